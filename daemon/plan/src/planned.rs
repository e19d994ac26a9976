//! A finished plan: what it books, and how measured bytes correct it.

use std::collections::BTreeMap;

use berth_api::{Place, Plan, size_text};

use crate::{BATCH, Device, DeviceAddress, PlaceUsage, Placement, Usage};

/// How many dry runs a load may take before it gives up on a plan that keeps exceeding a budget.
const MAX_CHECKS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    /// For the user.
    pub plan: Plan,
    /// For the worker.
    pub placement: Placement,
    pub(crate) host: HostFacts,
    /// The plan's notes that no measurement changes.
    pub(crate) reasons: Vec<String>,
}

/// What it takes to work out the host's figures again from measured ones.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostFacts {
    /// For the host and the unified devices together.
    pub ram: u64,
    /// Each of the plan's, with the bytes of its whole layers of experts.
    pub devices: Vec<(Device, u64)>,
    /// By the pin cap and the policy.
    pub may_pin: u64,
    pub lazy: u64,
    pub mmap: bool,
    pub repacked_experts: u64,
}

/// What a model holds in the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Booking {
    /// The host's total, and what unified devices take of the same RAM.
    pub host: u64,
    /// By name. A unified device's bytes are here too, against its own budget.
    pub devices: BTreeMap<String, u64>,
}

impl Planned {
    pub fn booking(&self) -> Booking {
        let devices = self.plan.devices.iter();
        Booking {
            host: self.plan.host.total + self.unified_bytes(),
            devices: devices.map(|d| (d.name.clone(), d.total)).collect(),
        }
    }

    /// The same placement, with the bytes of a dry run or of the loaded worker.
    #[must_use]
    pub fn measured(&self, usage: &Usage) -> Planned {
        let mut measured = self.clone();
        let devices = measured.plan.devices.iter_mut().zip(&usage.devices);
        for ((place, used), &(_, whole)) in devices.zip(&self.host.devices) {
            record(place, used, whole);
        }
        let host = PlaceUsage {
            weights: usage.host.weights.saturating_sub(self.host.lazy),
            ..usage.host
        };
        record(&mut measured.plan.host, &host, 0);
        if !self.host.mmap {
            // A dry run copies nothing, so it leaves out the experts that devices hold too.
            measured.plan.host.cold = self.plan.host.cold.max(host.cold);
        }
        // A back end that lacks flash attention takes a larger mask, for one.
        let (pin, staging) = (&mut measured.placement.pin, self.placement.staging());
        let more = (usage.pinned_buffers + staging).saturating_sub(pin.min);
        (pin.min, pin.max) = (pin.min + more, pin.max + more);
        measured.plan.pin = pin.max.min(self.host.may_pin);
        measured.settle_host();
        measured
    }

    /// The same placement on dummy devices, for a dry run that needs no real one.
    pub fn on_dummy_devices(&self) -> Placement {
        let mut placement = self.placement.clone();
        for device in &mut placement.devices {
            device.address = DeviceAddress::Dummy;
        }
        placement
    }

    /// The first place that holds more than its budget.
    pub fn over_budget(&self) -> Option<&Place> {
        self.places().find(|place| place.total > place.budget).or({
            // The host's own budget stops at zero, however far unified devices exceed the RAM.
            (self.booking().host > self.host.ram).then_some(&self.plan.host)
        })
    }

    /// Takes the unified devices off the host's budget, and leaves on disk those of the host's
    /// `cold` bytes that exceed it.
    pub(crate) fn settle_host(&mut self) {
        let budget = self.host.ram.saturating_sub(self.unified_bytes());
        let host = &mut self.plan.host;
        let fixed = host.weights + host.state + host.compute;
        let past = host.cold.saturating_sub(budget.saturating_sub(fixed));
        // A repacked copy has no file behind it.
        let in_file = host.cold.saturating_sub(self.host.repacked_experts);
        let on_disk = if self.host.mmap { past.min(in_file) } else { 0 };
        host.budget = budget;
        host.cold -= on_disk;
        host.mapped = self.host.lazy + on_disk;
        host.total = fixed + host.cold;
        self.plan.notes.clone_from(&self.reasons);
        if on_disk > 0 {
            self.plan.notes.push(format!(
                "{} of experts pass the host's budget. They stay mapped and are read from disk as \
                 needed, which is much slower.",
                size_text(on_disk)
            ));
        }
    }

    fn unified_bytes(&self) -> u64 {
        let devices = self.plan.devices.iter().zip(&self.host.devices);
        devices
            .map(|(place, (device, _))| device.of_ram(place.total))
            .sum()
    }

    /// Whether any experts stay on disk. Look-up tables always do.
    pub(crate) fn reads_disk(&self) -> bool {
        self.plan.host.mapped > self.host.lazy
    }

    pub(crate) fn hot(&self) -> u64 {
        self.plan.devices.iter().map(|place| place.hot).sum()
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        self.plan.devices.iter().chain([&self.plan.host])
    }
}

/// The engine counts `whole` bytes of experts among its weights; a plan shows them as hot.
fn record(place: &mut Place, used: &PlaceUsage, whole: u64) {
    let whole = whole.min(used.weights);
    place.weights = used.weights - whole;
    place.state = used.state;
    place.compute = used.compute;
    place.hot = whole + used.hot_cache;
    place.cold = used.cold;
    place.total = place.sum();
}

/// Bytes that the planner keeps free on each place, because a dry run needed them.
///
/// The survey ran on a dummy device, and a real back end may pad a tensor or lack an operation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Margins {
    bytes: BTreeMap<String, u64>,
    /// Spreading tensors turned out to cost more than it saves.
    pub(crate) whole_layers_only: bool,
    /// So did a larger batch.
    pub(crate) usual_batch_only: bool,
    /// For each device that turned out to lack one, an operation of the experts.
    refusals: BTreeMap<String, String>,
    dry_runs: usize,
}

impl Margins {
    /// Takes a dry run of `planned`. Gives the plan as measured if it fits, `None` if it is to be
    /// made again with these margins, and an error once several plans have not fitted.
    pub fn check(
        &mut self,
        model: &str,
        planned: &Planned,
        usage: &Usage,
    ) -> Result<Option<Planned>, String> {
        let known = self.refusals.len();
        self.refusals.extend(usage.refusals.iter().cloned());
        if self.refusals.len() > known {
            return Ok(None);
        }
        let measured = planned.measured(usage);
        // What the survey missed grows with the batch, and a margin for it would outlast its cause.
        let has_grown = (planned.places().zip(measured.places()))
            .any(|(before, after)| 2 * after.compute > 3 * before.compute);
        let is_too_large = (has_grown && measured.over_budget().is_some())
            || measured.plan.pin < measured.placement.pin.min;
        if is_too_large && planned.plan.batch > BATCH && !self.usual_batch_only {
            self.usual_batch_only = true;
            return Ok(None);
        }
        let Some(place) = measured.over_budget() else {
            return Ok(Some(measured));
        };
        self.dry_runs += 1;
        if self.dry_runs == MAX_CHECKS {
            return Err(format!(
                "{model} does not fit: a dry run took {} of {}, which has {}. Lower its `context`.",
                size_text(place.total),
                place.name,
                size_text(place.budget),
            ));
        }
        self.widen(planned, &measured);
        Ok(None)
    }

    fn widen(&mut self, planned: &Planned, measured: &Planned) {
        // The engine gives up a fused operation, such as flash attention, whose weights lie on
        // another device. A margin for that would outlast its cause.
        let mut places = planned.places().zip(measured.places());
        let devices = &planned.placement.devices;
        let spread = devices.iter().any(|device| !device.tensors.is_empty());
        if spread && places.any(|(before, after)| after.compute > 2 * before.compute) {
            self.whole_layers_only = true;
            return;
        }
        for (before, after) in planned.places().zip(measured.places()) {
            // Counted apart, since what a cache leaves unused changes from plan to plan.
            let growth = |bytes: fn(&Place) -> u64| bytes(after).saturating_sub(bytes(before));
            let surplus = growth(|place| place.weights + place.state + place.compute)
                + growth(|place| place.hot + place.cold + place.mapped);
            let margin = self.bytes.entry(before.name.clone()).or_default();
            *margin = surplus.max(*margin);
        }
    }

    pub(crate) fn refusal(&self, device: &str) -> Option<&String> {
        self.refusals.get(device)
    }

    pub(crate) fn of(&self, place: &str) -> u64 {
        self.bytes.get(place).copied().unwrap_or(0)
    }
}
