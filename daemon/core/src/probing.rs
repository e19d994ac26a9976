//! Starts probes, and takes what they find.

use crate::{Action, Core, CoreReply, ProbeResult};

impl Core {
    /// Memory has been freed or the config has changed, so no earlier probe will do for a load.
    pub(crate) fn probe_again(&mut self) {
        self.probes.forget_ahead();
        if let Some(admission) = &mut self.admission {
            admission.probe_again();
        }
    }

    pub(crate) fn start_probe(&mut self) {
        if self.probes.is_running() {
            return;
        }
        if let Some(admission) = &mut self.admission
            && admission.join_probe()
        {
            self.probes
                .request(self.models[&admission.model].config.setup.remotes(), None);
        }
        if let Some(mut remotes) = self.probes.start() {
            remotes.retain(|remote| !self.ledger.is_held(remote, &[]));
            self.actions
                .push(Action::Probe(remotes.into_iter().collect()));
        }
    }

    pub(crate) fn probed(&mut self, probe: ProbeResult) {
        self.ledger.record(probe);
        let callers = self.probes.end().into_iter();
        self.actions
            .extend(callers.map(|caller| Action::Reply(caller, Ok(CoreReply::Done))));
        if let Some(admission) = &mut self.admission {
            admission.probe_ended();
        }
    }
}
