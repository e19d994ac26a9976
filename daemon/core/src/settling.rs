//! Tells the caller of a reload once its changes have reached the workers.

use std::mem;

use super::model::{Model, Phase, Want};
use super::{Action, Core, Reply};
use berth_api::Rejection;

impl Core {
    /// The models that are not yet as the config says, whichever reload that began with.
    pub(super) fn unsettled(&self) -> Vec<String> {
        let unsettled = self.models.values().filter(|model| {
            model.removed
                || model.wanted == Some(Want::Replacement)
                || (model.wanted == Some(Want::Load) && model.missing.is_none())
        });
        unsettled.map(|model| model.name.clone()).collect()
    }

    pub(super) fn answer_settled(&mut self) {
        for mut settling in mem::take(&mut self.settling) {
            settling.pending.retain(|name| {
                let outcome = match self.models.get(name) {
                    Some(model) => model.outcome(),
                    None => Some(Ok(format!("{name} is unloaded."))),
                };
                let is_pending = outcome.is_none();
                settling.outcomes.extend(outcome);
                is_pending
            });
            let are_updated = self
                .workers()
                .all(|worker| !worker.listens() || self.leases.is_settled(worker.id));
            let reply = if self.is_stopping() {
                Err(Rejection::Stopping)
            } else if settling.pending.is_empty() && are_updated {
                Ok(Reply::Settled(settling.outcomes))
            } else {
                self.settling.push(settling);
                continue;
            };
            self.actions.push(Action::Reply(settling.ticket, reply));
        }
    }
}

impl Model {
    /// What has come of its change, or `None` while that goes on.
    fn outcome(&self) -> Option<Result<String, String>> {
        let name = &self.name;
        if let Some(missing) = &self.missing {
            return Some(Ok(format!("{}.", missing.reason)));
        }
        let is_ending = |phase: &Phase| match phase {
            Phase::Draining(_) => self.removed,
            other => matches!(other, Phase::Stopping(_)),
        };
        if matches!(self.wanted, Some(Want::Load | Want::Replacement))
            || self.workers.iter().any(|worker| is_ending(&worker.phase))
        {
            return None;
        }
        Some(match (self.serving(), &self.failure) {
            (Some(_), Some(failure)) if self.lags() => Err(format!(
                "{}\n{name} goes on with its earlier settings.",
                failure.cause
            )),
            (Some(_), _) if self.living().count() > 1 => Ok(format!(
                "{name} is ready. Its old worker is finishing its requests."
            )),
            (Some(_), _) => Ok(format!("{name} is ready.")),
            (None, Some(failure)) => Err(failure.cause.clone()),
            (None, None) => Ok(format!("{name} is unloaded.")),
        })
    }
}
