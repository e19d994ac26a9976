//! The one path from a request to an answer. Each API is a translation onto it.

use berth_engine::protocol::{Answer, Piece, Task, TokenUsage};

use super::ApiError;
use crate::requests::Answers;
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
    pub async fn start(self, supervisor: &Supervisor) -> Result<Answering, ApiError> {
        let mut answers = Answers::start(supervisor, self.model, self.task).await?;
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
