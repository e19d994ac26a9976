//! What the supervisor and a child say to each other.
//!
//! The child's standard input is one end of a socket pair, which carries a JSON value a line in
//! both directions. The first line is a [`Job`]. The child exits when the socket closes. It logs
//! to standard error, where the engine's last words are found if it aborts.

use std::path::PathBuf;

use berth_api::{PinnedBy, PullRequest};
pub use berth_experts::HostKernels;
use berth_plan::{PinDemand, Placement, Usage, Wishes};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Lists the local GPUs or, given `host:port`, that one lent device. Replies with a
    /// `Vec<berth_plan::FoundDevice>`, and fails when nothing answers at that address.
    ///
    /// A lent device takes one client at a time, and a probe of a busy one blocks. So probe each
    /// in a child of its own, with a time limit, and never one that a worker holds.
    Probe { remote: Option<String> },
    /// A dry run on stand-in devices, which touches no real one. `path` is any shard. Replies with
    /// a [`berth_plan::Survey`], and fails with the file's name and the cause for a bad file.
    Survey { path: PathBuf, wishes: Wishes },
    /// A dry run of a placement on the real devices. Replies with a [`Usage`].
    Check { path: PathBuf, placement: Placement },
    /// Sends [`berth_api::PullProgress`], and replies with a [`berth_api::StoredModel`]. The child
    /// may be killed at any point: the same pull goes on from there.
    Pull {
        state_dir: PathBuf,
        request: PullRequest,
    },
    /// Loads a model, then takes [`Command`]s and sends [`Event`]s.
    Serve(Box<Load>),
}

/// What a short job sends: any number of progress lines, then its outcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply<T, P = ()> {
    Progress(P),
    Done(T),
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    /// The first shard.
    pub path: PathBuf,
    pub placement: Placement,
    pub threads: u32,
    pub kernels: HostKernels,
    pub mmap: bool,
    /// The folder in which expert heat is kept.
    pub heat_dir: PathBuf,
    pub tuning: Tuning,
}

/// The settings that change while a model serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The most bytes that the worker may keep page-locked.
    pub lease: u64,
    pub register: bool,
    pub frozen: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Requests past `parallel`, or past the context's room, wait in the worker in order.
    Generate { id: u64, request: Box<Generation> },
    /// Nothing more is sent for a cancelled request.
    Cancel { id: u64 },
    /// Answered by one [`Event::Tuned`], in order.
    Tune(Tuning),
    /// Saves heat and exits. Unfinished requests are dropped.
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The share loaded so far, from 0 to 1.
    Loading(f32),
    Ready {
        usage: Usage,
        stats: Stats,
    },
    /// The worker cannot go on, and exits.
    Failed(String),
    /// Sent when figures change, and before each [`Answer::Done`].
    Stats(Stats),
    /// The worker now keeps within this lease.
    Tuned {
        lease: u64,
        stats: Stats,
    },
    Answer {
        id: u64,
        answer: Answer,
    },
}

/// Totals since loading.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub pinned: PinnedBy,
    /// As measured; replaces the placement's.
    pub pin_demand: PinDemand,
    /// Why less is locked or registered than the lease allows, and which setting to change.
    pub pin_note: Option<String>,
    /// Tokens that went through the model, prompts included.
    pub tokens: u64,
    /// `None` without a cache.
    pub cache: Option<CacheStats>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheStats {
    pub uses: u64,
    /// Uses that the hot pool served.
    pub hits: u64,
    /// Experts moved in while serving.
    pub uploads: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Generation {
    pub prompt: Prompt,
    /// `None`: until the model stops or the context is full.
    pub max_tokens: Option<u32>,
    pub stop: Vec<String>,
    /// Asks for log-probabilities, with this many alternatives for each token.
    pub logprobs: Option<u32>,
    pub sampling: Sampling,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Prompt {
    /// Goes through the model's template. Control tokens in a message stay text.
    Chat(Vec<Message>),
    /// Taken as it is, control tokens included.
    Text(String),
    Tokens(Vec<i32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

/// A field that is `None` takes the model file's own default, or else berth's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(i32, f32)>,
    /// Keeps going past the model's end-of-text tokens, for benchmarks.
    pub ignore_eos: bool,
}

/// A request gets `Refused`, or else `Accepted`, any number of `Text`, and `Done` or `Failed`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Refused(Refusal),
    /// The prompt is valid and fits. The request may still wait for its turn.
    Accepted,
    /// Whole characters, never part of a stop string.
    Text {
        text: String,
        logprobs: Vec<TokenLogprobs>,
    },
    Done {
        finish: Finish,
        usage: TokenUsage,
    },
    Failed(String),
}

/// The request's own fault.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the prompt has {prompt} tokens and the model's context holds {context}, answer included. \
         Shorten the prompt, or raise `context` for this model"
    )]
    TooLong { prompt: u64, context: u32 },
    #[error("{0}")]
    Invalid(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// The model ended its answer, or wrote a stop string.
    Stop,
    /// `max_tokens` or the context ran out.
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenUsage {
    pub prompt: u32,
    /// The part of the prompt that was still in the cache.
    pub cached: u32,
    pub completion: u32,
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
