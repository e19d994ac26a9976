//! The hardware that a plan may use: a probed machine less its bookings, or a rig.

use serde::{Deserialize, Serialize};

use crate::DeviceAddress;

/// The host's name in policies and plans. No device may have it.
pub const HOST: &str = "host";

/// What a device's default budget leaves of its free memory.
pub const DRIVER_RESERVE: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub host: Host,
    /// Those that are present. A policy that names another gets [`crate::Refusal::Missing`].
    pub devices: Vec<Device>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// What this model may take now, on the host and on unified devices together.
    pub budget: u64,
    pub pin_cap: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// As policies name it.
    pub name: String,
    pub address: DeviceAddress,
    pub kind: DeviceKind,
    /// Its memory is the host's, so whatever lies here counts against both budgets.
    pub unified: bool,
    /// Of a unified device's budget, what the firmware has set aside and so is not the host's.
    pub dedicated: u64,
    /// All of its memory, which `cold_min_memory` is compared with.
    pub memory: u64,
    /// What this model may take now.
    pub budget: u64,
}

impl Device {
    /// What these bytes on it take of the host's RAM.
    pub fn of_ram(&self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.dedicated) * u64::from(self.unified)
    }
}

/// In order of preference. Only a policy that names a remote device uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Discrete,
    Integrated,
    Remote,
}

/// What all models together may use of a device, of which other programs have `taken` some.
pub fn device_budget(memory: u64, taken: u64, configured: Option<u64>) -> u64 {
    // An operator may leave the driver less than its reserve, but other programs never take that.
    let left_over = configured.and_then(|budget| memory.checked_sub(budget));
    let reserve = left_over.map_or(DRIVER_RESERVE, |left| left.min(DRIVER_RESERVE));
    memory
        .saturating_sub(taken + reserve)
        .min(configured.unwrap_or(u64::MAX))
}
