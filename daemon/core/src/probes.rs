//! The queues of device probes. The local devices have one and each lent device has its own, so one
//! that does not answer holds up only those who need it.

use std::collections::BTreeMap;

use crate::CallerId;

/// A lent device's endpoint, or `None` for the local devices.
type Target = Option<String>;

#[derive(Default)]
pub struct Probes {
    queues: BTreeMap<Target, Queue>,
    callers: Vec<(CallerId, Ticket)>,
    /// The model for which a probe was asked beside its survey, until that probe is out of date.
    ahead: Option<(String, Ticket)>,
}

/// One probe runs at a time, for all who have asked. They are numbered from 1.
#[derive(Default)]
struct Queue {
    wanted: u64,
    started: u64,
    ended: u64,
}

/// The probes that someone waits for.
pub struct Ticket(Vec<(Target, u64)>);

impl Probes {
    /// Queues a probe of the local devices and of these lent ones.
    pub fn request(&mut self, remotes: Vec<String>) -> Ticket {
        let each = remotes.into_iter().map(Some).chain([None]).map(|target| {
            let queue = self.queues.entry(target.clone()).or_default();
            queue.wanted = queue.started + 1;
            (target, queue.wanted)
        });
        Ticket(each.collect())
    }

    pub fn request_for(&mut self, caller: CallerId, remotes: Vec<String>) {
        let ticket = self.request(remotes);
        self.callers.push((caller, ticket));
    }

    /// Asks for the probe that `model` is going to need, so that it runs beside its survey.
    pub fn request_ahead(&mut self, model: &str, remotes: Vec<String>) {
        self.ahead = Some((model.to_owned(), self.request(remotes)));
    }

    pub fn forget_ahead(&mut self) {
        self.ahead = None;
    }

    /// It serves no later admission.
    pub fn take_ahead(&mut self, model: &str) -> Option<Ticket> {
        self.ahead
            .take()
            .filter(|(name, _)| name == model)
            .map(|(_, ticket)| ticket)
    }

    /// Whether it is done, and no later probe may yet connect to one of its lent devices.
    pub fn is_settled(&self, ticket: &Ticket) -> bool {
        let is_quiet = |(target, _): &(Target, u64)| {
            target.is_none() || self.queues[target].started == self.queues[target].ended
        };
        self.is_done(ticket) && ticket.0.iter().all(is_quiet)
    }

    pub fn lacks_only_lent(&self, ticket: &Ticket) -> bool {
        let has_local = |(target, number): &(Target, u64)| {
            target.is_none() && self.queues[target].ended >= *number
        };
        ticket.0.iter().any(has_local) && !self.is_settled(ticket)
    }

    fn is_done(&self, ticket: &Ticket) -> bool {
        ticket
            .0
            .iter()
            .all(|(target, number)| self.queues[target].ended >= *number)
    }

    /// Gives the probes to begin. A lent device that a worker holds would not answer one.
    pub fn start(&mut self, is_held: impl Fn(&str) -> bool) -> Vec<Target> {
        let mut begun = Vec::new();
        for (target, queue) in self
            .queues
            .iter_mut()
            .filter(|(_, it)| it.started == it.ended && it.wanted > it.started)
        {
            queue.started += 1;
            match target.as_deref().is_some_and(&is_held) {
                true => queue.ended += 1,
                false => begun.push(target.clone()),
            }
        }
        begun
    }

    pub fn end(&mut self, target: Target) {
        self.queues.entry(target).or_default().ended += 1;
    }

    /// The callers whose probes have ended.
    pub fn take_served(&mut self) -> Vec<CallerId> {
        let (served, waiting): (Vec<_>, _) = std::mem::take(&mut self.callers)
            .into_iter()
            .partition(|it| self.is_done(&it.1));
        self.callers = waiting;
        served.into_iter().map(|(caller, _)| caller).collect()
    }
}
