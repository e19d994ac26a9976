//! The events that the core takes, and the actions that it returns.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use berth_api::Rejection;
use berth_plan::{FoundDevice, Placement, Survey, Usage};
use berth_protocol::{LiveSettings, Load, ModelSpec};
use serde::{Deserialize, Serialize};

/// Names one [`CoreRequest`], which gets at most one [`CoreReply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallerId(pub u64);

/// Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

/// The model that a survey, a check of its tokenizer or a dry run is for.
#[derive(Clone, Debug)]
pub struct NamedSpec {
    pub name: String,
    pub spec: ModelSpec,
}

#[derive(Debug)]
pub enum Event {
    Request(CallerId, CoreRequest),
    /// The caller is done, or has gone.
    Leave(CallerId),
    Surveyed(NamedSpec, SurveyOutcome),
    TokenizerChecked(NamedSpec, FileStamp, Result<(), String>),
    Probed(ProbeResult),
    /// The dry run has ended, and its process is reaped.
    DryRunEnded(WorkerId, Result<Usage, String>),
    Worker(WorkerId, WorkerReport),
    /// The store's models, by name.
    Pulled(BTreeMap<String, PathBuf>),
    /// The models that were loaded when the daemon last ran.
    Restore(Vec<SavedModel>),
    ConfigRejected(String),
    /// Drain and stop. The second time, do not wait for running requests.
    Stop,
    /// The time that [`super::Core::next_deadline`] gave has come.
    Tick,
}

#[derive(Debug)]
pub enum CoreRequest {
    /// A worker of this model for a task. It stays loaded until the caller leaves.
    Answer(String),
    /// The same for an operator, who overrides `load = "manual"` and back-off. With a `file`, the
    /// model need not be known yet.
    Load {
        model: String,
        file: Option<PathBuf>,
    },
    Unload(String),
    /// Probes the local devices, and these lent ones.
    Probe(Vec<String>),
    /// Waits until these models, and every worker's pins, are as the config says.
    AwaitReload(Vec<String>),
}

/// A model that is loaded again after a restart. Its fields are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedModel {
    pub name: String,
    /// Where it was loaded by its path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<PathBuf>,
}

/// Changes when any of a model's files does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp(pub u64);

#[derive(Clone, Debug)]
pub enum SurveyOutcome {
    Surveyed(Surveyed),
    /// The files still have the stamp that was given.
    Unchanged,
    /// Without a stamp where the files could not even be read.
    Failed {
        cause: String,
        stamp: Option<FileStamp>,
    },
}

#[derive(Clone, Debug)]
pub struct Surveyed {
    pub stamp: FileStamp,
    pub survey: Arc<Survey>,
    pub tokenizer: TokenizerCheck,
}

/// A survey builds no tokenizer, since the worker is about to. So one is built beforehand only
/// where a bad one would cost another worker its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenizerCheck {
    Due,
    Running,
    Passed,
}

#[derive(Clone, Debug)]
pub enum ProbeResult {
    Local(Result<Vec<FoundDevice>, String>),
    /// With its endpoint.
    Remote(String, Result<FoundDevice, String>),
}

#[derive(Debug)]
pub enum WorkerReport {
    /// With its process id.
    Started(u32),
    /// An event about its load, its pins or its counts.
    Sent(berth_protocol::WorkerEvent),
    /// It has brought its first request to a good end.
    Answered,
    /// It was killed for this cause, and its process does not end.
    Stuck(String),
    /// Its process is reaped.
    Ended(WorkerExit),
}

#[derive(Debug)]
pub struct WorkerExit {
    pub cause: String,
    /// It was killed or crashed, and did not give up by itself.
    pub was_sudden: bool,
}

#[derive(Debug)]
pub enum Action {
    Reply(CallerId, Result<CoreReply, Rejection>),
    /// Read the files' headers and, unless they have this stamp, survey them in a child.
    Survey(NamedSpec, Option<FileStamp>),
    CheckTokenizer(NamedSpec, FileStamp),
    /// The lent device at this endpoint, or else the local ones.
    Probe(Option<String>),
    DryRun(WorkerId, NamedSpec, Placement),
    Spawn {
        worker: WorkerId,
        model: String,
        load: Box<Load>,
        /// The worker before it has died.
        is_restart: bool,
    },
    Update(WorkerId, LiveSettings),
    /// Store this list, in the order of loading.
    Save(Vec<SavedModel>),
    Stop(WorkerId, WorkerStop),
}

#[derive(Debug)]
pub struct WorkerStop {
    /// Requests that still run fail with it.
    pub cause: String,
    /// It is killed, and so does not save its heat.
    pub at_once: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CoreReply {
    Granted(WorkerId),
    /// A sentence for each model. An error is a change that did not apply.
    Reloaded(Vec<Result<String, String>>),
    Done,
}

impl CoreReply {
    /// Empty unless it is `Reloaded`.
    pub fn outcomes(self) -> Vec<Result<String, String>> {
        match self {
            Self::Reloaded(outcomes) => outcomes,
            Self::Granted(_) | Self::Done => Vec::new(),
        }
    }
}
