//! Adds up each task's choices, and ends the task with the last of them.

use std::collections::HashMap;

use super::request::{Goal, Request};
use crate::protocol::{Answer, Piece, TokenUsage};

#[derive(Default)]
pub struct Tasks {
    /// For each, the choices that are not over, and the usage of those that are.
    open: HashMap<u64, (usize, TokenUsage)>,
    answers: Vec<(u64, Answer)>,
}

impl Tasks {
    pub fn open(&mut self, id: u64, choices: usize, prompt: u32) {
        let usage = TokenUsage {
            prompt,
            ..TokenUsage::default()
        };
        self.open.insert(id, (choices, usage));
    }

    pub fn close(&mut self, id: u64) {
        self.open.remove(&id);
    }

    pub fn is_open(&self, id: u64) -> bool {
        self.open.contains_key(&id)
    }

    /// Passes on what a step has brought a request. Returns whether that is over.
    pub fn hear(&mut self, request: &Request, outcome: Result<Vec<Piece>, &str>) -> bool {
        let Request { id, choice, .. } = *request;
        let Some((left, usage)) = self.open.get_mut(&id) else {
            return true;
        };
        let pieces = match outcome {
            Ok(pieces) => pieces,
            Err(cause) => {
                self.end(id, Answer::Failed(cause.into()));
                return true;
            }
        };
        let is_over = matches!(pieces.last(), Some(Piece::Finish(_) | Piece::Embedding(_)));
        self.answers.extend(
            pieces
                .into_iter()
                .map(|piece| (id, Answer::Piece { choice, piece })),
        );
        if !is_over {
            return false;
        }
        // The choices of a generation have one prompt, which is counted once.
        if choice == 0 || request.embeds() {
            usage.cached += request.cached.unwrap_or(0) as u32;
        }
        if let Goal::Answer(writer) = &request.goal {
            usage.completion += writer.written() as u32;
            usage.reasoning += writer.reasoning_tokens();
        }
        *left -= 1;
        if let (0, usage) = (*left, *usage) {
            self.end(id, Answer::Done { usage });
        }
        true
    }

    pub fn take_answers(&mut self) -> Vec<(u64, Answer)> {
        std::mem::take(&mut self.answers)
    }

    fn end(&mut self, id: u64, answer: Answer) {
        self.close(id);
        self.answers.push((id, answer));
    }
}
