use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{PinnedBy, Plan};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub pin: PinStatus,
    /// Why the config on disk is not the one in force.
    pub config_error: Option<String>,
    pub devices: Vec<DeviceStatus>,
    pub host: HostStatus,
    pub models: Vec<ModelStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinStatus {
    /// `pin_cap`, or what the system allows where that is less.
    pub cap: u64,
    /// What the workers have really locked.
    pub used: u64,
    /// The highest `used` since the daemon started.
    pub peak: u64,
    /// Where the system allows less than `pin_cap`: how much, and which setting to change.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    /// What goes after `id =` in the config.
    pub id: String,
    pub description: String,
    /// Whether its memory is the host's.
    pub unified: bool,
    pub memory: u64,
    /// What all models together may use.
    pub budget: u64,
    pub booked: u64,
    /// Why the device cannot be used, if it cannot.
    pub missing: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostStatus {
    /// RAM, or the cgroup's limit where that is less.
    pub memory: u64,
    pub budget: u64,
    pub booked: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelStatus {
    pub name: String,
    pub state: ModelState,
    /// Why it failed, what it waits for, or why it drains.
    pub reason: Option<String>,
    /// While its worker loads: the share loaded so far, from 0 to 1.
    pub progress: Option<f32>,
    pub pid: Option<u32>,
    /// Once the model is ready, with the bytes as measured.
    pub plan: Option<Plan>,
    /// Requests being answered.
    pub active: u64,
    /// Requests waiting for the model to load.
    pub queued: u64,
    /// Its part of the pin cap.
    pub lease: u64,
    pub pinned: u64,
    pub pinned_by: PinnedBy,
    /// Why less is locked than the lease allows.
    pub pin_note: Option<String>,
    /// Tokens that went through the model since loading, prompts included.
    pub tokens: u64,
    /// `None` without a cache.
    pub cache: Option<CacheCounts>,
    /// `hits` over `uses`. `None` without a cache, and before its first use.
    pub hit_rate: Option<f64>,
}

/// Totals since loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheCounts {
    pub uses: u64,
    /// Uses of an expert that the hot pool served.
    pub hits: u64,
    /// Experts moved in while serving.
    pub uploads: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelState {
    #[default]
    Unloaded,
    /// For a device that is missing, or for room.
    Waiting,
    Loading,
    Ready,
    /// Finishing its requests, after which its worker stops.
    Draining,
    Failed,
}

impl fmt::Display for ModelState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unloaded => "unloaded",
            Self::Waiting => "waiting",
            Self::Loading => "loading",
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Failed => "failed",
        })
    }
}

/// A row of `ctl list`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedModel {
    pub name: String,
    pub origin: ModelOrigin,
    pub state: ModelState,
    pub path: PathBuf,
    /// Of all shards. `None` where the files cannot be read.
    pub size: Option<u64>,
}

/// How the daemon came to know a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelOrigin {
    Configured,
    Pulled,
    /// Loaded by its path, and forgotten when it is unloaded.
    File,
}
