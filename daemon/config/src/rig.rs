//! A machine described in a file, to plan for hardware that is not here.

use std::collections::BTreeMap;

use berth_api::control::RigFile;
use berth_plan::{
    Device, DeviceAddress, DeviceId, DeviceKind, Host, Machine, Policy, device_budget,
};
use serde::Deserialize;

use super::ConfigError;
use super::keys::{DEFAULT_HOST_BUDGET, DEFAULT_PIN_CAP, check_device_name};
use super::layers::{Fault, Layers};
use super::policy_keys::PolicyKeys;
use super::values::{Amount, Size};
use crate::HostLimits;

#[derive(Debug)]
pub struct Rig {
    pub machine: Machine,
    pub policy: Policy,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RigKeys {
    host: HostKeys,
    #[serde(default)]
    devices: BTreeMap<String, DeviceKeys>,
    #[serde(default)]
    policy: PolicyKeys,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct HostKeys {
    memory: Size,
    pin_cap: Option<Amount>,
    budget: Option<Amount>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [devices.NAME]")]
struct DeviceKeys {
    memory: Size,
    id: Option<DeviceId>,
    budget: Option<Amount>,
    #[serde(default)]
    unified: bool,
    dedicated: Option<Size>,
}

impl Rig {
    pub fn parse(file: &RigFile) -> Result<Self, ConfigError> {
        let layers = Layers::default().with_file(file.path.clone(), &file.text)?;
        let keys: RigKeys = layers.extract()?;
        let mut names = keys.devices.keys();
        names
            .try_for_each(|name| check_device_name(name))
            .and_then(|()| {
                keys.devices
                    .iter()
                    .try_for_each(|(name, keys)| keys.check(name))
            })
            .and_then(|()| keys.policy.check_pools(&["policy"], keys.devices.keys()))
            .map_err(|fault| layers.locate(fault))?;

        let limits = HostLimits::unrestricted(keys.host.memory.0);
        let host = Host {
            budget: limits.budget(keys.host.budget.unwrap_or(DEFAULT_HOST_BUDGET)),
            pin_cap: limits.pin_cap(keys.host.pin_cap.unwrap_or(DEFAULT_PIN_CAP)),
        };
        let devices = keys
            .devices
            .into_iter()
            .map(|(name, keys)| keys.device(name))
            .collect();
        Ok(Self {
            machine: Machine { host, devices },
            policy: keys.policy.policy(),
        })
    }
}

impl DeviceKeys {
    fn check(&self, name: &str) -> Result<(), Fault> {
        let problem = match self.dedicated {
            Some(_) if !self.unified => "only a device with `unified = true` has such a part",
            Some(Size(part)) if part > self.memory.0 => {
                "it is a part of `memory`, so it cannot be larger"
            }
            _ => return Ok(()),
        };
        Err(Fault::new(
            &["devices", name, "dedicated"],
            problem.to_owned(),
        ))
    }

    fn device(self, name: String) -> Device {
        let (address, kind) = match self.id {
            Some(DeviceId::Remote(endpoint)) => {
                (DeviceAddress::Remote(endpoint), DeviceKind::Remote)
            }
            _ if self.unified => (DeviceAddress::Dummy, DeviceKind::Integrated),
            _ => (DeviceAddress::Dummy, DeviceKind::Discrete),
        };
        let Size(memory) = self.memory;
        let budget = device_budget(memory, 0, self.budget.map(|budget| budget.of(memory)));
        Device {
            name,
            address,
            kind,
            unified: self.unified,
            dedicated: device_budget(self.dedicated.map_or(0, |it| it.0), 0, None),
            memory,
            budget,
        }
    }
}
