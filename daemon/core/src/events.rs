//! What the core is told, and what it asks to have done.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use berth_api::Rejection;
use berth_plan::{FoundDevice, Placement, Survey, Usage};
use berth_protocol::{Counts, LiveSettings, Load, ModelSpec, PinStats};
use serde::{Deserialize, Serialize};

/// One caller's business with the core. It gets at most one [`Reply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

#[derive(Debug)]
pub enum Event {
    Ask(Ticket, Ask),
    /// The caller is done, or has gone.
    Leave(Ticket),
    Surveyed {
        model: String,
        spec: ModelSpec,
        finding: Finding,
    },
    TokenizerChecked {
        model: String,
        stamp: FileStamp,
        outcome: Result<(), String>,
    },
    Probed(Probe),
    /// The dry run has ended, and its process is reaped.
    Checked(Result<Usage, String>),
    Worker(WorkerId, Report),
    /// The store's models, by name.
    Pulled(BTreeMap<String, PathBuf>),
    /// The models that were loaded when the daemon last ran.
    Restore(Vec<Remembered>),
    ConfigRejected(String),
    /// Drain and stop. The second time, do not wait for running requests.
    Stop,
    /// The time that [`super::Core::next_deadline`] gave has come.
    Tick,
}

#[derive(Debug)]
pub enum Ask {
    /// A model to answer a request, held until the ticket leaves.
    Answer {
        model: String,
    },
    /// The same for an operator, who overrides `load = "manual"` and back-off. With a `file`, the
    /// model need not be known yet.
    Load {
        model: String,
        file: Option<PathBuf>,
    },
    Unload {
        model: String,
    },
    /// A fresh look at the local devices, and at these lent ones.
    Probe {
        remotes: Vec<String>,
    },
    /// Waits until these models, and every worker's pins, are as the config says.
    Settle {
        models: Vec<String>,
    },
}

/// A model that is loaded again after a restart. Its fields are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered {
    pub name: String,
    /// Where it was loaded by its path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<PathBuf>,
}

/// Changes when any of a model's files does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp(pub u64);

#[derive(Clone, Debug)]
pub enum Finding {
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
pub struct Probe {
    pub local: Result<Vec<FoundDevice>, String>,
    /// By `host:port`.
    pub remote: Vec<(String, Result<FoundDevice, String>)>,
}

#[derive(Debug)]
pub enum Report {
    Started {
        pid: u32,
    },
    Loading(f32),
    Ready(Usage),
    Pins(PinStats),
    Updated(PinStats),
    Counts(Counts),
    /// It has brought its first request to a good end.
    Answered,
    /// It was killed for this cause, and its process does not end.
    Stuck(String),
    /// Its process is reaped.
    Ended(Ending),
}

#[derive(Debug)]
pub struct Ending {
    pub cause: String,
    /// It was killed or crashed, and did not give up by itself.
    pub was_sudden: bool,
}

#[derive(Debug)]
pub enum Action {
    Reply(Ticket, Result<Reply, Rejection>),
    /// Read the files' headers and, unless they have this stamp, survey them in a child.
    Survey {
        model: String,
        spec: ModelSpec,
        unless: Option<FileStamp>,
    },
    CheckTokenizer {
        model: String,
        spec: ModelSpec,
        stamp: FileStamp,
    },
    Probe {
        remotes: Vec<String>,
    },
    Check {
        model: String,
        spec: ModelSpec,
        placement: Placement,
    },
    Spawn {
        worker: WorkerId,
        model: String,
        load: Box<Load>,
        /// The worker before it has died.
        is_restart: bool,
    },
    Update(WorkerId, LiveSettings),
    /// Store this list, in the order of loading.
    Remember(Vec<Remembered>),
    /// Requests that still run fail with `cause`.
    Stop {
        worker: WorkerId,
        cause: String,
        at_once: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Granted(WorkerId),
    /// A sentence for each model. An error is a change that did not apply.
    Settled(Vec<Result<String, String>>),
    Done,
}

impl Reply {
    /// Empty unless it is `Settled`.
    pub fn outcomes(self) -> Vec<Result<String, String>> {
        match self {
            Self::Settled(outcomes) => outcomes,
            Self::Granted(_) | Self::Done => Vec::new(),
        }
    }
}
