//! Who waits for a look at the devices. One probe runs at a time, for all of them.

use std::collections::BTreeSet;

use crate::Ticket;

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

    /// Begins the probe that is wanted, if any, and gives its lent devices.
    pub fn start(&mut self) -> Option<BTreeSet<String>> {
        let Round { callers, remotes } = self.next.take()?;
        self.running = Some(callers);
        Some(remotes)
    }

    /// Gives those who have waited for it.
    pub fn end(&mut self) -> Vec<Ticket> {
        self.running.take().unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }
}
