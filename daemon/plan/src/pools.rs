//! Turns a policy's names into devices, and chooses the pools that it leaves out.

use std::cmp::Reverse;

use crate::{Device, DeviceKind, HOST, Margins, PlanInput, Refusal, Strategy};

/// The engine takes 16 back ends, of which the CPU and the executor are two.
const MAX_DEVICES: usize = 14;

/// Devices are indices into the machine's.
pub struct Pools {
    pub dense: DevicePool,
    /// Dense layers may run on the host.
    pub spill: bool,
    pub hot: DevicePool,
    /// `None` is the host.
    pub cold: Vec<Option<usize>>,
}

#[derive(Clone)]
pub struct DevicePool {
    /// The sets of devices to try, each holding the one before. A named pool has just one.
    choices: Vec<Vec<usize>>,
    pub named: bool,
}

impl DevicePool {
    fn named(devices: Vec<usize>) -> Self {
        Self {
            choices: vec![devices],
            named: true,
        }
    }

    /// The best device, the best two, and so on: by kind, and only then by size.
    fn fewest_of(mut candidates: Vec<usize>, devices: &[Device]) -> Self {
        candidates.sort_by_key(|&d| (devices[d].kind, Reverse(devices[d].budget)));
        candidates.truncate(MAX_DEVICES);
        let best = |count| {
            // Layers run in an order that no budget changes, so that more memory never hurts.
            let mut set = candidates[..count].to_vec();
            set.sort_by_key(|&d| (devices[d].kind, d));
            set
        };
        let count = candidates.len();
        Self {
            choices: (count.min(1)..=count).map(best).collect(),
            named: false,
        }
    }

    pub fn choices(&self) -> impl Iterator<Item = &[usize]> {
        self.choices.iter().map(Vec::as_slice)
    }

    pub fn all(&self) -> &[usize] {
        self.choices().last().unwrap_or_default()
    }

    /// Among its own choices, berth gives an integrated GPU only what the cards cannot hold.
    pub fn strategy(&self, wanted: Strategy, set: &[usize], devices: &[Device]) -> Strategy {
        let mixed = set.iter().any(|&d| devices[d].kind != devices[set[0]].kind);
        if mixed && !self.named {
            Strategy::Fill
        } else {
            wanted
        }
    }
}

impl Pools {
    pub fn resolve(input: &PlanInput, margins: &Margins) -> Result<Self, Refusal> {
        let (policy, devices) = (input.policy, &input.machine.devices);
        let dense = members(input, "dense", &policy.dense)?;
        let hot = members(input, "hot", &policy.hot)?;
        let mut cold = members(input, "cold", &policy.cold)?;
        if dense.iter().rev().skip(1).any(Option::is_none) {
            return Err(invalid(input, "\"host\" must come last in `dense`"));
        }
        if hot.contains(&None) {
            return Err(invalid(input, "\"host\" belongs in `cold`, not in `hot`"));
        }
        let spill = dense.is_empty() || dense.contains(&None);
        let [dense, hot, cold_devices] =
            [&dense, &hot, &cold].map(|pool| pool.iter().flatten().copied().collect::<Vec<_>>());
        if dense.len() + hot.iter().filter(|d| !dense.contains(d)).count() > MAX_DEVICES {
            let fault = format!("`dense` and `hot` may name {MAX_DEVICES} devices at most");
            return Err(invalid(input, &fault));
        }

        // A policy that names devices never leaves them, even for a pool that it leaves out.
        let local = (0..devices.len()).filter(|&d| devices[d].kind != DeviceKind::Remote);
        let named = [&dense, &hot, &cold_devices];
        let candidates = match named.into_iter().find(|pool| !pool.is_empty()) {
            Some(pool) => pool.clone(),
            None => local.collect(),
        };
        let chosen = DevicePool::fewest_of(candidates, devices);
        let mut hot = match (&policy.hot, &policy.dense) {
            (Some(_), _) => DevicePool::named(hot),
            (None, Some(_)) if policy.named_devices().next().is_some() => {
                DevicePool::named(dense.clone())
            }
            (None, _) => chosen.clone(),
        };
        let dense = match policy.dense {
            Some(_) => DevicePool::named(dense),
            None => chosen,
        };
        let is_able = |&device: &usize| margins.refusal(&devices[device].name).is_none();
        hot.choices.iter_mut().for_each(|set| set.retain(is_able));
        cold.retain(|member| member.as_ref().is_none_or(is_able));
        Ok(Self {
            dense,
            spill,
            hot,
            cold,
        })
    }

    /// The dense and hot sets to try together, the fewest devices first.
    pub fn choices(&self) -> impl Iterator<Item = (&[usize], &[usize])> {
        fn nth(pool: &DevicePool, n: usize) -> &[usize] {
            pool.choices().nth(n).unwrap_or(pool.all())
        }
        let count = self.dense.choices.len().max(self.hot.choices.len());
        (0..count).map(|n| (nth(&self.dense, n), nth(&self.hot, n)))
    }

    /// Every device of any pool, once, the dense ones first and in the order of their layers.
    pub fn devices(&self) -> Vec<usize> {
        let pools = self.dense.all().iter().chain(self.hot.all());
        let mut devices = Vec::new();
        for &device in pools.chain(self.cold.iter().flatten()) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        devices
    }
}

fn members(
    input: &PlanInput,
    key: &str,
    names: &Option<Vec<String>>,
) -> Result<Vec<Option<usize>>, Refusal> {
    let mut members = Vec::new();
    for name in names.iter().flatten() {
        let mut devices = input.machine.devices.iter();
        let member = devices.position(|device| device.name == *name);
        if member.is_none() && name != HOST {
            return Err(Refusal::Missing {
                model: input.model.to_owned(),
                device: name.clone(),
            });
        }
        if members.contains(&member) {
            return Err(invalid(input, &format!("`{key}` names \"{name}\" twice")));
        }
        members.push(member);
    }
    Ok(members)
}

fn invalid(input: &PlanInput, fault: &str) -> Refusal {
    Refusal::Invalid(match input.policy_name {
        Some(name) => format!("in policy \"{name}\", {fault}"),
        None => format!("in the policy, {fault}"),
    })
}
