//! The keys of a policy, in the config or in a rig.

use berth_plan::{HOST, Policy, Strategy};
use serde::Deserialize;

use super::layers::{Fault, suggest};
use super::values::Size;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [policies.NAME]")]
pub struct PolicyKeys {
    dense: Option<Vec<String>>,
    hot: Option<Vec<String>>,
    cold: Option<Vec<String>>,
    dense_strategy: Option<Strategy>,
    hot_strategy: Option<Strategy>,
    hot_budget: Option<Size>,
    cold_min_memory: Option<Size>,
    pin: Option<Size>,
    pub register: Option<bool>,
    pub heat: Option<Heat>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Heat {
    Adaptive,
    Frozen,
}

impl PolicyKeys {
    /// `table` is where these keys stand.
    pub fn check_pools<'a>(
        &self,
        table: &[&str],
        devices: impl Iterator<Item = &'a String>,
    ) -> Result<(), Fault> {
        let known: Vec<_> = devices.map(String::as_str).chain([HOST]).collect();
        for (key, pool) in [
            ("dense", &self.dense),
            ("hot", &self.hot),
            ("cold", &self.cold),
        ] {
            let pool = pool.as_deref().unwrap_or_default();
            for (index, name) in pool.iter().enumerate() {
                let problem = if !known.contains(&name.as_str()) {
                    format!("no device is named {name:?}. {}", suggest(name, &known))
                } else if pool[..index].contains(name) {
                    format!("{name:?} is listed twice")
                } else if name == HOST && key == "hot" {
                    "the host cannot hold hot experts. For no hot pool, write hot = []".into()
                } else if name == HOST && index + 1 < pool.len() {
                    format!("{HOST:?} must come last")
                } else {
                    continue;
                };
                return Err(Fault::new(&[table, &[key]].concat(), problem));
            }
        }
        Ok(())
    }

    pub fn policy(&self) -> Policy {
        let default = Policy::default();
        Policy {
            dense: self.dense.clone(),
            hot: self.hot.clone(),
            cold: self.cold.clone(),
            dense_strategy: self.dense_strategy.unwrap_or(default.dense_strategy),
            hot_strategy: self.hot_strategy.unwrap_or(default.hot_strategy),
            hot_budget: self.hot_budget.map(|size| size.0),
            cold_min_memory: self
                .cold_min_memory
                .map_or(default.cold_min_memory, |size| size.0),
            pin: self.pin.map(|size| size.0),
        }
    }
}
