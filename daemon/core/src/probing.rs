//! Starts probes, and takes what they find.

use crate::{Action, Core, Probe, Reply};

impl Core {
    /// Memory has been freed or the config has changed, so no earlier probe will do for a load.
    pub(super) fn probe_again(&mut self) {
        self.probes.forget_ahead();
        if let Some(admission) = &mut self.admission {
            admission.probe_again();
        }
    }

    pub(super) fn start_probe(&mut self) {
        if self.probes.is_running() {
            return;
        }
        if let Some(admission) = &mut self.admission
            && admission.join_probe()
        {
            self.probes
                .want(self.models[&admission.model].config.setup.remotes(), None);
        }
        if let Some(mut remotes) = self.probes.start() {
            remotes.retain(|remote| !self.ledger.is_held(remote, &[]));
            self.actions.push(Action::Probe {
                remotes: remotes.into_iter().collect(),
            });
        }
    }

    pub(super) fn probed(&mut self, probe: Probe) {
        self.ledger.record(probe);
        let callers = self.probes.end().into_iter();
        self.actions
            .extend(callers.map(|ticket| Action::Reply(ticket, Ok(Reply::Done))));
        if let Some(admission) = &mut self.admission {
            admission.probe_ended();
        }
    }
}
