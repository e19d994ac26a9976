//! The first line that a child reads, and what a short job sends back.

use std::path::PathBuf;
use std::time::Duration;

use berth_api::PullRequest;
use berth_plan::{DeviceAddress, Placement};
use serde::{Deserialize, Serialize};

use crate::{Load, ModelSpec};

/// How often a child that is idle or gets anywhere says so: a worker by an event, a survey
/// and a dry run by [`JobReply::Progress`].
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Lists the local GPUs or, given `host:port`, that one lent device. Replies with a
    /// `Vec<berth_plan::FoundDevice>`, and fails when nothing answers at that address.
    ///
    /// A lent device takes one client at a time, and a probe of a busy one blocks. So probe each
    /// in a child of its own, with a time limit, and never one that a worker holds.
    Probe { remote: Option<String> },
    /// A dry run on dummy devices, which touches no real one. Replies with a
    /// [`berth_plan::Survey`], and fails with the file's name and the cause for a bad file. Like
    /// every dry run, it builds no tokenizer.
    Survey(ModelSpec),
    /// Builds the model's tokenizer, and replies with `()` if that works.
    CheckTokenizer(ModelSpec),
    /// A dry run of a placement on the real devices. Replies with a [`berth_plan::Usage`].
    DryRun(ModelSpec, Placement),
    /// Sends [`berth_api::PullProgress`], and replies with a [`berth_api::StoredModel`]. The child
    /// may be killed at any point: the same pull goes on from there.
    Pull {
        state_dir: PathBuf,
        request: PullRequest,
    },
    /// Started by a worker, for the tokenizer of this file. Forks a sandbox for each request.
    ForkServer(PathBuf),
    /// Loads a model, then takes [`crate::Command`]s and sends [`crate::WorkerEvent`]s.
    Serve(Box<Load>),
}

impl Job {
    /// The ids of those that it uses.
    pub fn lent_devices(&self) -> Vec<String> {
        let placement = match self {
            Self::Probe { remote } => {
                return remote.iter().map(|at| format!("rpc://{at}")).collect();
            }
            Self::DryRun(_, placement) => placement,
            Self::Serve(load) => &load.placement,
            _ => return Vec::new(),
        };
        let id = |address: &DeviceAddress| match address {
            DeviceAddress::Remote(at) => Some(format!("rpc://{at}")),
            _ => None,
        };
        placement
            .devices
            .iter()
            .filter_map(|device| id(&device.address))
            .collect()
    }
}

/// What a short job sends: any number of progress lines, then its outcome.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobReply<T, P = ()> {
    Progress(P),
    Done(T),
    Failed(String),
}
