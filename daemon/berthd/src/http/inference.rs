//! The one path from a request to an answer. Each API is a translation onto it.

use berth_engine::protocol::{Answer, Finish, Generation, TokenLogprobs, TokenUsage};

use super::ApiError;
use crate::children::Answers;
use crate::core::{Ask, Denial};
use crate::supervisor::Supervisor;

#[derive(Debug)]
pub struct Inference {
    pub model: String,
    pub generation: Generation,
}

/// An answer on its way. Dropping it cancels the request.
pub struct Answering(Answers);

#[derive(Default)]
pub struct Text {
    pub text: String,
    pub logprobs: Vec<TokenLogprobs>,
}

pub struct Ending {
    pub finish: Finish,
    pub usage: TokenUsage,
}

pub enum Piece {
    Text(Text),
    End(Ending),
}

impl Inference {
    /// Returns once the model is loaded and has accepted the prompt, so that every refusal comes
    /// before a stream begins.
    pub async fn start(self, supervisor: &Supervisor) -> Result<Answering, ApiError> {
        let granted = supervisor.ask(Ask::Answer { model: self.model }).await?;
        let worker = granted.worker.clone().ok_or(Denial::Stopping)?;
        let mut answers = worker.generate(self.generation, Box::new(granted));
        match answers.next().await {
            Answer::Accepted => Ok(Answering(answers)),
            other => Err(unwelcome(other)),
        }
    }
}

impl Answering {
    /// Nothing follows an end or an error.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        match self.0.next().await {
            Answer::Text { text, logprobs } => Ok(Piece::Text(Text { text, logprobs })),
            Answer::Done { finish, usage } => Ok(Piece::End(Ending { finish, usage })),
            other => Err(unwelcome(other)),
        }
    }

    pub async fn whole(mut self) -> Result<(Text, Ending), ApiError> {
        let mut whole = Text::default();
        loop {
            match self.next().await? {
                Piece::Text(piece) => {
                    whole.text += &piece.text;
                    whole.logprobs.extend(piece.logprobs);
                }
                Piece::End(ending) => return Ok((whole, ending)),
            }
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
