//! What a worker is told, and what it reports.

use std::path::PathBuf;

use berth_api::{CacheCounts, PinnedBy};
use berth_plan::{PinDemand, Placement, Usage};
use serde::{Deserialize, Serialize};

use crate::{Answer, ModelSpec, RequestDefaults, RequestError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub spec: ModelSpec,
    pub placement: Placement,
    /// The folder in which expert heat is kept. Without one, it is not.
    pub heat_dir: Option<PathBuf>,
    pub live: LiveSettings,
}

/// The settings that change while a model serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveSettings {
    /// The most bytes that the worker may keep page-locked.
    pub lease: u64,
    pub register: bool,
    pub frozen: bool,
}

/// Who asks: a socket peer's user, or an API key. Nothing that one has sent serves another.
pub type Tenant = u128;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Requests past `parallel`, or past the context's room, wait in the worker in order.
    ///
    /// The next line holds the [`crate::Task`], which only the request's sandbox parses.
    Start {
        id: u64,
        tenant: Tenant,
        defaults: RequestDefaults,
    },
    /// Nothing more is sent for a cancelled request.
    Cancel { id: u64 },
    /// Answered by one [`WorkerEvent::Updated`], in order.
    Update(LiveSettings),
    /// Saves heat and exits. Unfinished requests are dropped.
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerEvent {
    /// The share loaded so far, from 0 to 1.
    Loading(f32),
    /// Follows the first `Pins` and `Counts`.
    Ready(Usage),
    Heartbeat,
    /// The task's wait is over, and the next step holds some of it. Sent for each choice.
    Began {
        id: u64,
    },
    /// The worker cannot go on, and exits.
    Failed(String),
    Pins(PinStats),
    /// The worker now keeps within the lease of the oldest unanswered [`Command::Update`].
    Updated(PinStats),
    /// Sent a few times a second while steps run, and before each [`Answer::Done`].
    Counts(Counts),
    /// Nothing follows an error.
    Answer {
        id: u64,
        answer: Result<Answer, RequestError>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PinStats {
    pub pinned: PinnedBy,
    /// As measured; replaces the placement's.
    pub demand: PinDemand,
    /// Why less is locked or registered than the lease allows, and which setting to change.
    pub note: Option<String>,
}

/// Totals since loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// Tokens that went through the model, prompts included.
    pub tokens: u64,
    /// `None` without a cache.
    pub cache: Option<CacheCounts>,
}
