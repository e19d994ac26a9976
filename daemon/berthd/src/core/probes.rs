//! Looks at the devices. One probe runs at a time, for all who want one.

use std::collections::BTreeSet;

use super::{Action, Core, Probe, Reply, Ticket};

#[derive(Default)]
pub struct Probes {
    next: Option<Round>,
    /// The callers of the probe that runs.
    running: Option<Vec<Ticket>>,
    /// The model for which a probe was asked beside its survey, until that probe is out of date.
    ahead_of: Option<String>,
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

    /// Asks for the probe that `model` is going to need, so that it runs beside its survey.
    pub fn want_ahead(&mut self, model: &str, remotes: Vec<String>) {
        self.want(remotes, None);
        self.ahead_of = Some(model.to_owned());
    }

    pub fn forget_ahead(&mut self) {
        self.ahead_of = None;
    }

    /// Whether the last probe, ended or not, was begun ahead for this model and still serves it.
    /// It serves no later admission.
    pub fn take_ahead(&mut self, model: &str) -> bool {
        self.ahead_of.take().is_some_and(|name| name == model) && self.next.is_none()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }
}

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
