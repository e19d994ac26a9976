//! What a worker says to its fork server and to its requests' sandboxes.
//!
//! A frame is two lengths, a JSON value, and bytes that belong to it: a task's text, or a mask.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use berth_ggml::Token;
use berth_grammar::Mask;
use berth_protocol::{Delta, Finish, RequestDefaults, RequestError, Sampling, TokenLogprobs};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The engine walks templates and schemas, and for some models words, by recursion.
pub const STACK: usize = 64 << 20;

/// To the fork server.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// A socket follows, for the new sandbox.
    Fork,
    /// Builds what a sandbox has just built within its limits, so that later ones start with it.
    Keep(Needs),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    /// With its source, unless it is the model's own.
    pub template: Option<Option<String>>,
    pub token_trie: bool,
}

/// A sandbox's first frame, whose bytes are the task.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub model: ModelFacts,
    pub defaults: RequestDefaults,
    pub limits: Limits,
}

/// What a tokenizer does not tell of its model.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelFacts {
    pub context: u32,
    pub takes_whole_inputs: bool,
    /// How many values an embedding has, or why there is none.
    pub embedding: Result<usize, String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub memory: u64,
    /// Of the processor, so that a busy host fails no request. For preparing, and for each token.
    pub time: Duration,
    /// It is prepared at a low priority.
    pub is_large: bool,
}

/// To a sandbox: the token that was sampled for a choice.
#[derive(Serialize, Deserialize)]
pub struct Sampled {
    pub choice: u32,
    /// `None` for one that ends the answer.
    pub token: Option<Token>,
    pub logprobs: Option<TokenLogprobs>,
    /// Why no more will come, if so.
    pub finish: Option<Finish>,
    /// The choice's tokens so far.
    pub count: u32,
}

/// From a sandbox.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// What it is about to do, and so what it died of if it does.
    Stage(Stage),
    Prepared {
        work: Work,
        needs: Needs,
        memory: u64,
    },
    /// How each choice may begin. Follows [`Work::Generate`].
    First(Next),
    /// The reply to a [`Sampled`], after which the choice goes on.
    Next {
        choice: u32,
        deltas: Vec<Delta>,
        next: Next,
    },
    Ended {
        choice: u32,
        deltas: Vec<Delta>,
        tokens: u32,
        reasoning: u32,
    },
    Failed(RequestError),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stage {
    Reading,
    Template,
    Tokenizer,
    Grammar,
    Answer,
}

/// A task that is valid and fits.
#[derive(Serialize, Deserialize)]
pub enum Work {
    Count(usize),
    Embed {
        inputs: Vec<Vec<Token>>,
        width: usize,
    },
    Generate(Answers),
}

#[derive(Serialize, Deserialize)]
pub struct Answers {
    pub prompt: Vec<Token>,
    /// As the scheduler takes them.
    pub partings: Vec<usize>,
    pub choices: u32,
    /// The most tokens of each.
    pub limit: usize,
    pub logprobs: Option<u32>,
    pub sampling: Sampling,
}

/// Which token may come next.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Next {
    pub forced: Option<Token>,
    /// `None` allows all.
    #[serde(skip)]
    pub mask: Option<Mask>,
    /// These are allowed only if the model likes one of them best of all.
    pub unprompted: Vec<Token>,
}

impl Report {
    fn next(&mut self) -> Option<&mut Next> {
        match self {
            Self::First(next) | Self::Next { next, .. } => Some(next),
            _ => None,
        }
    }

    pub fn send(mut self, socket: &UnixStream) -> io::Result<()> {
        let mask = self.next().and_then(|next| next.mask.take());
        send(socket, &self, &mask.unwrap_or_default().0)
    }

    pub fn receive(socket: &UnixStream) -> io::Result<Self> {
        let (mut report, bytes): (Self, _) = receive(socket)?;
        if let Some(next) = report.next().filter(|_| !bytes.is_empty()) {
            next.mask = Some(Mask(bytes));
        }
        Ok(report)
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let [first, second] = [&json, bytes].map(|part| (part.len() as u32).to_le_bytes());
    socket.write_all(&[&first, &second, &json[..], bytes].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<u8>)> {
    let mut lengths = [[0; 4]; 2];
    socket.read_exact(lengths.as_flattened_mut())?;
    let [json, bytes] = lengths.map(|length| u32::from_le_bytes(length) as usize);
    let mut frame = vec![0; json + bytes];
    socket.read_exact(&mut frame)?;
    let message = serde_json::from_slice(&frame[..json])?;
    frame.drain(..json);
    Ok((message, frame))
}
