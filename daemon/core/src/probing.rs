//! Starts probes, and takes what they find.

use crate::admission::{Admission, AdmissionStage, RoomSearch};
use crate::{Action, Core, CoreReply, ProbeResult};

impl Core {
    /// Memory has changed hands or the config has changed, so no earlier probe will do for a load.
    pub(crate) fn probe_again(&mut self) {
        self.probes.forget_ahead();
        self.admissions
            .values_mut()
            .for_each(Admission::probe_again);
    }

    pub(crate) fn start_probes(&mut self) {
        for admission in self.admissions.values_mut() {
            if let AdmissionStage::Room(search @ RoomSearch { probe: None, .. }) =
                &mut admission.stage
                && let Some(model) = self.models.get(&admission.model)
            {
                search.probe = Some(self.probes.request(model.config.setup.remotes()));
            }
        }
        for target in self.probes.start(|remote| self.ledger.is_held(remote, &[])) {
            self.ledger.probe_begins(target.as_deref());
            self.actions.push(Action::Probe(target));
        }
        let served = self.probes.take_served().into_iter();
        self.actions
            .extend(served.map(|caller| Action::Reply(caller, Ok(CoreReply::Done))));
    }

    pub(crate) fn probed(&mut self, probe: ProbeResult) {
        self.probes.end(match &probe {
            ProbeResult::Local(_) => None,
            ProbeResult::Remote(endpoint, _) => Some(endpoint.clone()),
        });
        self.ledger.record(probe);
        self.start_probes();
    }
}
