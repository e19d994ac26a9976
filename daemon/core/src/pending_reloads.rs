//! Replies to `ctl reload` once its changes have reached the workers.

use std::mem;

use berth_api::Rejection;

use crate::model::{LoadReason, Model, WorkerState};
use crate::{Action, Core, CoreReply};

impl Core {
    /// The models that are not yet as the config says, whichever reload that began with.
    pub(crate) fn pending_models(&self) -> Vec<String> {
        let pending = self.models.values().filter(|model| {
            model.removed
                || model.load_reason == Some(LoadReason::Replacement)
                || (model.load_reason == Some(LoadReason::FirstLoad) && model.missing.is_none())
        });
        pending.map(|model| model.name.clone()).collect()
    }

    pub(crate) fn answer_reloads(&mut self) {
        for mut reload in mem::take(&mut self.pending_reloads) {
            reload.pending.retain(|name| {
                let outcome = match self.models.get(name) {
                    Some(model) => model.outcome(),
                    None => Some(Ok(format!("{name} is unloaded."))),
                };
                let is_pending = outcome.is_none();
                reload.outcomes.extend(outcome);
                is_pending
            });
            let are_updated = self.workers().all(|worker| {
                !worker.takes_updates() || self.leases.has_acknowledged_all(worker.id)
            });
            let reply = if self.is_stopping() {
                Err(Rejection::Stopping)
            } else if reload.pending.is_empty() && are_updated {
                Ok(CoreReply::Reloaded(reload.outcomes))
            } else {
                self.pending_reloads.push(reload);
                continue;
            };
            self.actions.push(Action::Reply(reload.caller, reply));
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
        let is_stopping = |state: &WorkerState| match state {
            WorkerState::Draining(_) => self.removed,
            other => matches!(other, WorkerState::Stopping(_)),
        };
        let reason = self.load_reason;
        if matches!(
            reason,
            Some(LoadReason::FirstLoad | LoadReason::Replacement)
        ) || self.workers.iter().any(|worker| is_stopping(&worker.state))
        {
            return None;
        }
        let failure = self.failure.as_ref().filter(|_| self.serves_old_settings());
        if let Some(cause) = self
            .fallback
            .as_ref()
            .map(|it| &it.cause)
            .or(failure.map(|it| &it.cause))
        {
            return Some(Err(format!(
                "{cause}\n{name} goes on with its earlier settings."
            )));
        }
        Some(match (self.serving(), &self.failure) {
            (Some(_), _) if self.living().count() > 1 => Ok(format!(
                "{name} is ready. Its old worker is finishing its requests."
            )),
            (Some(_), _) => Ok(format!("{name} is ready.")),
            (None, Some(failure)) => Err(failure.cause.clone()),
            (None, None) => Ok(format!("{name} is unloaded.")),
        })
    }
}
