//! Looks at the devices. One probe runs at a time, for all who want one.

use std::collections::BTreeSet;

use super::{Action, Core, Probe, Reply, Ticket};

#[derive(Default)]
pub struct Probes {
    next: Option<Round>,
    /// The callers of the probe that runs.
    running: Option<Vec<Ticket>>,
}

#[derive(Default)]
struct Round {
    callers: Vec<Ticket>,
    remotes: BTreeSet<String>,
}

impl Probes {
    /// Asks for a look at the local devices and at these lent ones.
    pub fn want(&mut self, remotes: Vec<String>, caller: Option<Ticket>) {
        let round = self.next.get_or_insert_default();
        round.remotes.extend(remotes);
        round.callers.extend(caller);
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }
}

impl Core {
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
        if let Some(Round {
            callers,
            mut remotes,
        }) = self.probes.next.take()
        {
            remotes.retain(|remote| !self.ledger.is_held(remote, &[]));
            self.probes.running = Some(callers);
            self.actions.push(Action::Probe {
                remotes: remotes.into_iter().collect(),
            });
        }
    }

    pub(super) fn probed(&mut self, probe: Probe) {
        self.ledger.record(probe);
        let callers = self.probes.running.take().into_iter().flatten();
        self.actions
            .extend(callers.map(|ticket| Action::Reply(ticket, Ok(Reply::Done))));
        if let Some(admission) = &mut self.admission {
            admission.probe_ended();
        }
    }
}
