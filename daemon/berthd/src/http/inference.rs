//! The one path from a request to an answer. Each API is a translation onto it.

use berth_engine::protocol::{Answer, Piece, Task, TokenUsage};

use super::ApiError;
use crate::children::Answers;
use crate::core::{Ask, Denial};
use crate::supervisor::Supervisor;

#[derive(Debug)]
pub struct Inference {
    pub model: String,
    pub task: Task,
}

/// An answer on its way. Dropping it cancels the request.
pub struct Answering {
    answers: Answers,
    pub prompt_tokens: u32,
}

pub enum Progress {
    Piece { choice: usize, piece: Piece },
    Done(TokenUsage),
}

impl Inference {
    /// Returns once the model is loaded and has accepted the task, so that every refusal comes
    /// before a stream begins.
    pub async fn start(mut self, supervisor: &Supervisor) -> Result<Answering, ApiError> {
        let (model, defaults) = supervisor
            .look(|core| {
                let model = core.real_name(self.model);
                let defaults = core.request_defaults(&model);
                (model, defaults)
            })
            .await?;
        defaults.fill_in(&mut self.task);
        let granted = supervisor.ask(Ask::Answer { model }).await?;
        let worker = granted.worker.clone().ok_or(Denial::Stopping)?;
        let mut answers = worker.start(self.task, Box::new(granted));
        match answers.next().await {
            Answer::Accepted { prompt_tokens } => Ok(Answering {
                answers,
                prompt_tokens,
            }),
            other => Err(unwelcome(other)),
        }
    }
}

impl Answering {
    /// Nothing follows [`Progress::Done`] or an error.
    pub async fn next(&mut self) -> Result<Progress, ApiError> {
        match self.answers.next().await {
            Answer::Piece { choice, piece } => Ok(Progress::Piece {
                choice: choice as usize,
                piece,
            }),
            Answer::Done { usage } => Ok(Progress::Done(usage)),
            other => Err(unwelcome(other)),
        }
    }
}

fn unwelcome(answer: Answer) -> ApiError {
    match answer {
        Answer::Refused(refusal) => refusal.into(),
        Answer::Failed(cause) => ApiError::failed(cause),
        _ => ApiError::failed("the model's worker answered out of order"),
    }
}
