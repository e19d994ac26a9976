//! The keys as they are written, their defaults, and the checks that span several of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_plan::{DeviceId, HOST};
use berth_protocol::HEARTBEAT_INTERVAL;
use serde::Deserialize;

use super::clients::{self, Listen};
use super::layers::{Fault, Layers, suggest};
use super::model_keys::ModelKeys;
use super::policy_keys::PolicyKeys;
use super::values::{Amount, Count, Time};
use super::{Config, ConfigError, DeviceConfig, Hardware, Limits, ModelConfig, Source};

pub const DEFAULT_PIN_CAP: Amount = Amount::Percent(25.0);
pub const DEFAULT_HOST_BUDGET: Amount = Amount::Percent(90.0);
const SHORTEST_HANG: Duration = HEARTBEAT_INTERVAL.saturating_mul(4);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct Keys {
    run_dir: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    listen: Option<String>,
    api_key_file: Option<PathBuf>,
    host: HostKeys,
    limits: LimitKeys,
    devices: BTreeMap<String, DeviceKeys>,
    policies: BTreeMap<String, PolicyKeys>,
    models: BTreeMap<String, ModelKeys>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct HostKeys {
    pin_cap: Option<Amount>,
    budget: Option<Amount>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct LimitKeys {
    queue: Option<Count<65536>>,
    wait: Option<Time>,
    stop: Option<Time>,
    hang: Option<Time>,
    slow_request: Option<Time>,
    slow_reader: Option<Time>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [devices.NAME]")]
struct DeviceKeys {
    id: Option<DeviceId>,
    budget: Option<Amount>,
}

impl Source {
    pub fn read(&self) -> Result<Config, ConfigError> {
        self.extract(&self.layers()?)
    }

    /// As if `text` were the main file, and there were no other layer.
    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        self.extract(&Layers::default().with_file(self.file().into(), text)?)
    }

    fn extract(&self, layers: &Layers) -> Result<Config, ConfigError> {
        let keys: Keys = layers.extract()?;
        keys.resolve(self).map_err(|fault| layers.locate(fault))
    }

    /// Templates and keys, which are read with the config.
    pub fn named_files(&self) -> Result<Vec<PathBuf>, ConfigError> {
        let keys: Keys = self.layers()?.extract()?;
        let templates = (keys.models.values())
            .filter_map(|model| clients::template_file(model.chat_template.as_ref()?, self));
        let key_file = keys.api_key_file.map(|file| self.resolve(&file));
        Ok(templates.chain(key_file).collect())
    }
}

impl Keys {
    fn resolve(self, source: &Source) -> Result<Config, Fault> {
        let hardware = self.hardware()?;
        let (mut models, mut pulled) = (BTreeMap::new(), BTreeMap::new());
        for (name, keys) in &self.models {
            check_name("models", name)?;
            let policy = match &keys.policy {
                None => &PolicyKeys::default(),
                Some(policy) => self.policies.get(policy).ok_or_else(|| {
                    let known: Vec<_> = self.policies.keys().collect();
                    let problem =
                        format!("no policy is named {policy:?}. {}", suggest(policy, &known));
                    Fault::new(&["models", name, "policy"], problem)
                })?,
            };
            if keys
                .path
                .as_ref()
                .is_some_and(|path| path.as_os_str().is_empty())
            {
                return Err(Fault::new(
                    &["models", name, "path"],
                    "give the path of a GGUF file, or leave it out for a pulled model",
                ));
            }
            let (table, path) = match &keys.path {
                Some(path) => (&mut models, source.resolve(path)),
                None => (&mut pulled, PathBuf::new()),
            };
            keys.check_batch(name)?;
            let model = ModelConfig {
                defaults: Arc::new(keys.request_defaults(name, source)?),
                ..keys.resolve(path, policy, &hardware)
            };
            table.insert(name.clone(), model);
        }
        let aliases = self.aliases()?;
        let key_file = self.api_key_file.map(|file| source.resolve(&file));
        let folder =
            |given: Option<PathBuf>, default| source.resolve(given.as_ref().unwrap_or(default));
        let time = |given: Option<Time>, seconds| {
            given.map_or(Duration::from_secs(seconds), |time| time.0)
        };
        let hang = time(self.limits.hang, 300);
        if hang < SHORTEST_HANG {
            let problem = format!("under {SHORTEST_HANG:?}, healthy workers would be killed");
            return Err(Fault::new(&["limits", "hang"], problem));
        }
        Ok(Config {
            run_dir: folder(self.run_dir, &source.folders.run_dir),
            state_dir: folder(self.state_dir, &source.folders.state_dir),
            listen: Listen::resolve(self.listen.as_deref(), key_file)?,
            pin_cap: self.host.pin_cap.unwrap_or(DEFAULT_PIN_CAP),
            hardware,
            limits: Limits {
                queue: self.limits.queue.map_or(256, |count| count.0 as usize),
                wait: time(self.limits.wait, 10),
                stop: time(self.limits.stop, 30),
                hang,
                // With no time at all, not even `ctl` would get through.
                slow_request: time(self.limits.slow_request, 60).max(Duration::from_secs(1)),
                slow_reader: time(self.limits.slow_reader, 600).max(Duration::from_secs(1)),
            },
            models,
            pulled,
            aliases,
        })
    }

    fn aliases(&self) -> Result<BTreeMap<String, String>, Fault> {
        let mut aliases = BTreeMap::new();
        for (name, keys) in &self.models {
            let fault = |problem| Fault::new(&["models", name, "aliases"], problem);
            for alias in &keys.aliases {
                if !is_name(alias) {
                    return Err(fault(NAME_RULE.into()));
                }
                let owner = self.models.get_key_value(alias).map(|(owner, _)| owner);
                if let Some(owner) = owner.or(aliases.get(alias)) {
                    return Err(fault(format!(
                        "{alias:?} is a name of the model {owner:?} already"
                    )));
                }
                aliases.insert(alias.clone(), name.clone());
            }
        }
        Ok(aliases)
    }

    fn hardware(&self) -> Result<Hardware, Fault> {
        let mut devices = BTreeMap::<String, DeviceConfig>::new();
        for (name, keys) in &self.devices {
            check_device_name(name)?;
            let id = keys
                .id
                .clone()
                .or_else(|| name.parse().ok())
                .ok_or_else(|| {
                    Fault::new(
                        &["devices", name],
                        "`id` is missing. `ctl devices` lists the ids",
                    )
                })?;
            if let Some((other, _)) = devices.iter().find(|(_, device)| device.id == id) {
                let problem = format!("{id} is named {other:?} already");
                return Err(Fault::new(&["devices", name, "id"], problem));
            }
            devices.insert(
                name.clone(),
                DeviceConfig {
                    id,
                    budget: keys.budget,
                },
            );
        }
        for (name, keys) in &self.policies {
            check_name("policies", name)?;
            for device in keys.policy().named_devices() {
                if let Ok(id) = device.parse() {
                    devices
                        .entry(device.into())
                        .or_insert(DeviceConfig { id, budget: None });
                }
            }
            keys.check_pools(&["policies", name], devices.keys())?;
        }
        Ok(Hardware {
            host_budget: self.host.budget.unwrap_or(DEFAULT_HOST_BUDGET),
            devices,
        })
    }
}

const NAME_RULE: &str =
    "a name cannot be empty, have spaces at its ends, or hold control characters";

/// Names end up in logs and tables.
fn is_name(name: &str) -> bool {
    !name.is_empty() && name.trim() == name && !name.contains(char::is_control)
}

fn check_name(table: &str, name: &str) -> Result<(), Fault> {
    if !is_name(name) {
        return Err(Fault::new(&[table, name], NAME_RULE));
    }
    Ok(())
}

pub fn check_device_name(name: &str) -> Result<(), Fault> {
    if name == HOST {
        return Err(Fault::new(
            &["devices", name],
            "this name stands for the host's own memory. Choose another",
        ));
    }
    check_name("devices", name)
}
