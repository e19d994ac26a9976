//! The queue of device probes. One runs at a time, for all who wait.

use std::collections::BTreeSet;

use crate::CallerId;

#[derive(Default)]
pub struct Probes {
    next: Option<ProbeRequest>,
    /// The callers of the probe that runs.
    running: Option<Vec<CallerId>>,
    /// The model for which a probe was asked beside its survey, until that probe is out of date.
    ahead_of: Option<String>,
}

#[derive(Default)]
struct ProbeRequest {
    callers: Vec<CallerId>,
    remotes: BTreeSet<String>,
}

impl Probes {
    /// Queues a probe of the local devices and of these lent ones.
    pub fn request(&mut self, remotes: Vec<String>, caller: Option<CallerId>) {
        let request = self.next.get_or_insert_default();
        request.remotes.extend(remotes);
        request.callers.extend(caller);
    }

    /// Asks for the probe that `model` is going to need, so that it runs beside its survey.
    pub fn request_ahead(&mut self, model: &str, remotes: Vec<String>) {
        self.request(remotes, None);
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

    /// Begins the probe that is queued, if any, and gives its lent devices.
    pub fn start(&mut self) -> Option<BTreeSet<String>> {
        let ProbeRequest { callers, remotes } = self.next.take()?;
        self.running = Some(callers);
        Some(remotes)
    }

    /// Gives those who have waited for it.
    pub fn end(&mut self) -> Vec<CallerId> {
        self.running.take().unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }
}
