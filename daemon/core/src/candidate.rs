//! Plans a model alone and beside others, and chooses the workers that have to leave for it.
//!
//! A tight budget rarely stops a plan: it makes a slow one. So a model is first planned as if it
//! were alone, and it moves in beside others only where that costs it nothing.

use berth_config::ModelConfig;
use berth_plan::{DeviceAddress, Margins, PlanInput, Planned, Policy, Refusal, Survey, plan};

use crate::{Ledger, WorkerId};

/// A model that is to be placed.
#[derive(Clone, Copy)]
pub struct LoadCandidate<'a> {
    pub name: &'a str,
    pub config: &'a ModelConfig,
    pub survey: &'a Survey,
    pub pin_cap: u64,
    pub margins: &'a Margins,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlacementError {
    /// A device may yet appear.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Refused(String),
}

impl LoadCandidate<'_> {
    /// Its plan on this machine with no other model loaded.
    pub fn alone(&self, ledger: &Ledger) -> Result<Planned, PlacementError> {
        let setup = &self.config.setup;
        let chooses = setup.policy.dense.is_none() || setup.policy.hot.is_none();
        if let Some(trouble) = ledger.local_trouble().filter(|_| chooses) {
            return Err(PlacementError::Missing(format!(
                "{} is waiting for its devices: {trouble}",
                self.name
            )));
        }
        self.plan(ledger, &ledger.workers())
            .map_err(|refusal| match &refusal {
                Refusal::Missing { device, .. } => {
                    PlacementError::Missing(match setup.hardware.devices.get(device) {
                        Some(device) => format!("{refusal}: {}", ledger.why_missing(&device.id)),
                        None => refusal.to_string(),
                    })
                }
                _ => PlacementError::Refused(refusal.to_string()),
            })
    }

    /// Its plan once the workers in `gone` have ended, if that is as good as `alone`.
    pub fn beside(&self, ledger: &Ledger, gone: &[WorkerId], alone: &Planned) -> Option<Planned> {
        let planned = self.plan(ledger, gone).ok()?;
        let is_held = |address: &DeviceAddress| matches!(address, DeviceAddress::Remote(at) if ledger.is_held(at, gone));
        let shares_a_remote = planned
            .placement
            .devices
            .iter()
            .any(|device| is_held(&device.address));
        (!shares_a_remote && is_as_good(&planned, alone)).then_some(planned)
    }

    fn plan(&self, ledger: &Ledger, gone: &[WorkerId]) -> Result<Planned, Refusal> {
        let setup = &self.config.setup;
        let request = PlanInput {
            model: self.name,
            policy_name: setup.policy_name.as_deref(),
            machine: &ledger.machine(setup, self.pin_cap, gone),
            policy: &Policy {
                pin: self.config.pinning.limit,
                ..setup.policy.clone()
            },
            settings: setup.spec.settings,
            survey: self.survey,
        };
        plan(&request, self.margins)
    }
}

/// The same context, no more in host memory or on disk, and no fewer hot experts. A hundredth is
/// allowed for the rounding that comes with another division.
fn is_as_good(planned: &Planned, best: &Planned) -> bool {
    let slow = |of: &Planned| of.booking().host - of.plan.host.compute + of.plan.host.mapped;
    let hot = |of: &Planned| of.plan.devices.iter().map(|place| place.hot).sum::<u64>();
    let at_most = |bytes: u64, limit: u64| bytes <= limit + limit / 100;
    planned.plan.context >= best.plan.context
        && at_most(slow(planned), slow(best))
        && at_most(planned.plan.host.mapped, best.plan.host.mapped)
        && at_most(hot(best), hot(planned))
}

/// Which `candidates` have to go. They are taken in order until that is `enough`, and then those
/// are spared whose going has made no difference.
pub fn choose_victims(
    candidates: &[WorkerId],
    enough: impl Fn(&[WorkerId]) -> bool,
) -> Vec<WorkerId> {
    let count = (0..candidates.len()).find(|&count| enough(&candidates[..count]));
    let mut victims = candidates[..count.unwrap_or(candidates.len())].to_vec();
    for index in (0..victims.len().saturating_sub(1)).rev() {
        let spared = victims.remove(index);
        if !enough(&victims) {
            victims.insert(index, spared);
        }
    }
    victims
}
