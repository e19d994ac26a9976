//! What the supervisor and a child say to each other.
//!
//! The child's standard input is one end of a socket pair, which carries a JSON value a line in
//! both directions. The first line is a [`Job`]. The child exits when the socket closes. It logs
//! to standard error, where the engine's last words are found if it aborts.

mod answer;
mod task;

use std::path::PathBuf;
use std::time::Duration;

use berth_api::{PinnedBy, PullRequest};
pub use berth_experts::HostKernels;
use berth_plan::{PinDemand, Placement, Usage, Wishes};
use serde::{Deserialize, Serialize};

pub use self::answer::*;
pub use self::task::*;

/// How often a child that is idle or gets anywhere says so: a worker by [`Event::Pulse`], a survey
/// and a dry run by [`Reply::Progress`].
pub const PULSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Lists the local GPUs or, given `host:port`, that one lent device. Replies with a
    /// `Vec<berth_plan::FoundDevice>`, and fails when nothing answers at that address.
    ///
    /// A lent device takes one client at a time, and a probe of a busy one blocks. So probe each
    /// in a child of its own, with a time limit, and never one that a worker holds.
    Probe { remote: Option<String> },
    /// A dry run on stand-in devices, which touches no real one. `path` is any shard. Replies with
    /// a [`berth_plan::Survey`], and fails with the file's name and the cause for a bad file. Like
    /// every dry run, it builds no tokenizer.
    Survey {
        path: PathBuf,
        wishes: Wishes,
        kernels: HostKernels,
    },
    /// Builds the tokenizer of a first shard, and replies with `()` if that works.
    CheckTokenizer { path: PathBuf },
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
    Start { id: u64, task: Box<Task> },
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
    Pulse,
    /// The task's wait is over, and the next step holds some of it. Sent for each choice.
    Began {
        id: u64,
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
