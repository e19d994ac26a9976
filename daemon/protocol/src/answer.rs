//! What a model says to a task.

use serde::{Deserialize, Serialize};

/// A task gets `Accepted`, any number of `Delta`, and `Done`, unless a [`RequestError`] ends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The task is valid and fits. It may still wait for its turn.
    Accepted { prompt_tokens: u32 },
    /// The deltas of several choices are interleaved.
    Delta { choice: u32, delta: Delta },
    /// Every choice has had its last delta.
    Done { usage: TokenUsage },
}

/// A generated choice is reasoning, text and tool calls, each of which may be missing, and then
/// `Finish`. Most models keep that order, but any kind may come again after another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Delta {
    Reasoning(String),
    /// Whole characters, never part of a stop string. Empty only where there are `logprobs`.
    Text {
        text: String,
        logprobs: Vec<TokenLogprobs>,
    },
    /// Begins a tool call.
    Call {
        id: String,
        name: String,
    },
    /// More of the JSON text of the latest call's arguments.
    Arguments(String),
    Finish(Finish),
    /// Of length 1.
    Embedding(Vec<f32>),
}

impl Delta {
    /// Whether it ends its choice.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finish(_) | Self::Embedding(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// The model ended its answer.
    End,
    /// It wrote this stop string.
    Stop(String),
    /// It ended its answer, which holds tool calls.
    Calls,
    /// `max_tokens` or the context ran out, perhaps in the middle of a call.
    Length,
}

/// All but `Failed` are the request's own fault, and come in place of [`Answer::Accepted`].
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum RequestError {
    #[error(
        "the prompt has {prompt} tokens and the model's context holds {context}, answer included. \
         Shorten the prompt, or raise `context` for this model"
    )]
    TooLong { prompt: u64, context: u32 },
    #[error(
        "input {index} has {tokens} tokens and the model takes {context}. Split it into shorter inputs"
    )]
    InputTooLong {
        index: usize,
        tokens: u64,
        context: u32,
    },
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenUsage {
    /// Counted once for all choices of a generation, and summed over the inputs of an embedding.
    pub prompt: u32,
    /// The part of the prompt that was still in the cache.
    pub cached: u32,
    /// Of all choices.
    pub completion: u32,
    /// The part of the completion that was reasoning.
    pub reasoning: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    /// Likeliest first.
    pub top: Vec<Logprob>,
}

/// From the model's own distribution, before any sampling setting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    /// The token's bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}
