//! The config in force: checked, and with every default filled in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_plan::{ContextLength, DeviceId, Policy};
use berth_protocol::{LiveSettings, ModelSpec, RequestDefaults};
use serde::Deserialize;

use crate::clients::Listen;
use crate::values::Amount;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub run_dir: PathBuf,
    pub state_dir: PathBuf,
    pub listen: Option<Listen>,
    pub pin_cap: Amount,
    pub hardware: Hardware,
    pub limits: Limits,
    pub models: BTreeMap<String, ModelConfig>,
    /// The settings for pulled models, with empty paths.
    pub pulled: BTreeMap<String, ModelConfig>,
    /// Each with the name of its model.
    pub aliases: BTreeMap<String, String>,
}

/// What the operator says about the machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    pub host_budget: Amount,
    /// Includes those that a policy names by their id.
    pub devices: BTreeMap<String, DeviceConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceConfig {
    pub id: DeviceId,
    pub budget: Option<Amount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most requests for one model, waiting and running together.
    pub queue: usize,
    /// How long a request waits for a busy model to make room, or for a missing device.
    pub wait: Duration,
    /// How long running requests may go on once the daemon is told to stop.
    pub stop: Duration,
    /// How long a child may get nowhere before it is killed.
    pub hang: Duration,
    /// How long a client may take to send a request's head, and again its body.
    pub slow_request: Duration,
    /// How long a client may leave its answer unread.
    pub slow_reader: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub setup: Setup,
    pub pinning: Pinning,
    pub load: LoadTrigger,
    pub idle_unload: Option<Duration>,
    pub defaults: Arc<RequestDefaults>,
}

/// The settings that a worker cannot change once it runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub spec: ModelSpec,
    pub policy_name: Option<String>,
    /// Without its `pin`, which is in [`Pinning`].
    pub policy: Policy,
    pub hardware: Hardware,
}

/// The settings that a worker takes while it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pinning {
    pub limit: Option<u64>,
    pub register: bool,
    pub frozen: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LoadTrigger {
    #[default]
    OnDemand,
    AtStart,
    Manual,
}

impl Pinning {
    pub fn live_settings(&self, lease: u64) -> LiveSettings {
        LiveSettings {
            lease,
            register: self.register,
            frozen: self.frozen,
        }
    }
}

impl DeviceConfig {
    /// `host:port`, for a lent device.
    pub fn remote(&self) -> Option<String> {
        match &self.id {
            DeviceId::Remote(endpoint) => Some(endpoint.clone()),
            _ => None,
        }
    }
}

impl Hardware {
    pub fn remotes(&self) -> Vec<String> {
        let devices = self.devices.values();
        devices.filter_map(DeviceConfig::remote).collect()
    }
}

impl Setup {
    /// The file that the model is known by.
    pub fn path(&self) -> &Path {
        &self.spec.parts.main
    }

    /// The lent devices that its policy names.
    pub fn remotes(&self) -> Vec<String> {
        let named = self
            .policy
            .named_devices()
            .filter_map(|name| self.hardware.devices.get(name));
        named.filter_map(DeviceConfig::remote).collect()
    }
}

pub fn context_length(context: berth_api::control::Context) -> ContextLength {
    match context {
        berth_api::control::Context::Tokens(tokens) => ContextLength::Tokens(tokens),
        berth_api::control::Context::Max => ContextLength::Max,
    }
}
