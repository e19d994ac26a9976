//! Running workers: what they report, their leases, and their end.

use std::time::Duration;

use berth_plan::PinDemand;

use super::leases::Claim;
use super::model::Setback;
use super::model::{Model, Phase, Worker};
use super::{Action, Core, Ending, Reply, Report, WorkerId};
use berth_api::Rejection;

/// Far longer than a worker takes to unlock even a whole host's memory.
const SHRINK_WAIT: Duration = Duration::from_secs(120);
pub const REPLACED: &str = "its settings have changed";

impl Core {
    pub(super) fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.models.values().flat_map(|model| &model.workers)
    }

    pub(super) fn reported(&mut self, id: WorkerId, report: Report) {
        let Some((index, model)) = self.models.values_mut().find_map(|model| {
            let index = model.workers.iter().position(|worker| worker.id == id)?;
            Some((index, model))
        }) else {
            return;
        };
        let worker = &mut model.workers[index];
        let is_loading = worker.is_loading();
        match report {
            Report::Started { pid } => worker.pid = Some(pid),
            Report::Loading(share) if is_loading => worker.phase = Phase::Loading(share),
            Report::Loading(_) => {}
            Report::Ready(usage) => {
                worker.planned = worker.planned.measured(&usage);
                self.ledger.correct(id, &worker.planned);
                if is_loading {
                    let took = self.now - worker.started;
                    tracing::info!(
                        model = model.name,
                        "{} is ready after {took:.1?}",
                        model.name
                    );
                    worker.phase = Phase::Ready;
                    worker.last_used = self.now;
                    model.wanted = None;
                    model
                        .failure
                        .take_if(|failure| failure.kind == Setback::CannotLoad);
                    for older in &mut model.workers[..index] {
                        older.retire(REPLACED, &mut self.actions);
                    }
                }
            }
            Report::Counts(counts) => worker.counts = counts,
            Report::Pins(pins) => worker.pins = pins,
            Report::Updated(pins) => {
                worker.pins = pins;
                worker.shrink_by = None;
                self.leases.acknowledge(id);
            }
            Report::Answered if worker.setup == model.config.setup => model.failure = None,
            Report::Answered => {}
            Report::Stuck(cause) => {
                let mut worker = model.workers.remove(index);
                let was_sudden = true;
                let ending = Ending { cause, was_sudden };
                model.lose(&worker, ending, self.now, &mut self.actions);
                (worker.phase, worker.shrink_by) = (Phase::Stuck, None);
                model.workers.insert(index, worker);
            }
            Report::Ended(ending) => {
                let worker = model.workers.remove(index);
                model.lose(&worker, ending, self.now, &mut self.actions);
                self.release(id);
            }
        }
        self.pin_peak = self.pin_peak.max(self.pinned());
    }

    pub(super) fn pinned(&self) -> u64 {
        self.workers()
            .map(|worker| worker.pins.pinned.total())
            .sum()
    }

    /// Call it only when no process has the memory.
    pub(super) fn release(&mut self, worker: WorkerId) {
        self.ledger.release(worker);
        self.leases.release(worker);
        self.probe_again();
    }

    pub(super) fn stop_finished_workers(&mut self) {
        let is_past = |deadline| matches!(deadline, Some(at) if self.now >= at);
        for model in self.models.values_mut() {
            if is_past(model.idle_deadline()) {
                model.wanted = None;
                model.retire("it was idle", &mut self.actions);
            }
            for worker in &mut model.workers {
                if let Phase::Draining(why) = &worker.phase
                    && (worker.holders.is_empty() || is_past(self.stop_by))
                {
                    self.actions.push(worker.stop(why.clone(), false));
                } else if is_past(worker.shrink_by) {
                    // Its phase stays, so that its end counts as a failure.
                    worker.shrink_by = None;
                    let cause = format!(
                        "its worker did not give back pinned memory within {SHRINK_WAIT:?}"
                    );
                    self.actions.push(Action::Stop {
                        worker: worker.id,
                        cause,
                        at_once: true,
                    });
                }
            }
            model.answer_unloaders(&mut self.actions);
        }
    }

    /// Sends each worker its lease and its settings, where they have changed.
    pub(super) fn update_workers(&mut self) {
        for model in self.models.values() {
            let admission = self.admission.as_ref();
            let awaits_lease = admission.is_some_and(|next| next.is_leasing(&model.name));
            let mut limit = model.config.pinning.limit;
            for (index, worker) in model.workers.iter().enumerate() {
                let (mut demand, held) = (worker.pins.demand, self.leases.may_lock(worker.id));
                // A policy's `pin` is for the whole model, so a worker makes way for its successor.
                if limit.is_some() && (awaits_lease || index + 1 < model.workers.len()) {
                    demand.max = demand.min;
                }
                let kept = PinDemand {
                    min: held,
                    max: held,
                };
                let claim = match worker.phase {
                    Phase::Stuck => Claim {
                        demand: kept,
                        limit: None,
                    },
                    _ => Claim { demand, limit },
                };
                self.leases.claim(worker.id, claim);
                limit = limit.map(|limit| limit.saturating_sub(held));
            }
        }
        let changes = self.leases.rebalance();
        for model in self.models.values_mut() {
            for worker in &mut model.workers {
                let live = model
                    .config
                    .pinning
                    .live_settings(self.leases.lease(worker.id));
                if live != worker.live {
                    if !changes.iter().any(|&(changed, _)| changed == worker.id) {
                        self.leases.repeat(worker.id);
                    }
                    worker.live = live;
                    self.actions.push(Action::Update(worker.id, live));
                }
                if worker.listens() && self.leases.is_shrinking(worker.id) {
                    worker.shrink_by.get_or_insert(self.now + SHRINK_WAIT);
                }
            }
        }
    }
}

impl Model {
    pub(super) fn retire(&mut self, why: &str, actions: &mut Vec<Action>) {
        for worker in &mut self.workers {
            worker.retire(why, actions);
        }
    }

    fn answer_unloaders(&mut self, actions: &mut Vec<Action>) {
        // A request that came during the drain may have brought a new worker.
        if self.living().any(Worker::is_leaving) {
            return;
        }
        for ticket in self.unloaders.drain(..) {
            let reply = match self.workers.iter().find(|worker| worker.is_stuck()) {
                Some(stuck) => Err(Rejection::Failed(stuck.stuck_text())),
                None => Ok(Reply::Done),
            };
            actions.push(Action::Reply(ticket, reply));
        }
    }
}

impl Worker {
    /// It gets no new requests, and stops after its last.
    pub(super) fn retire(&mut self, why: &str, actions: &mut Vec<Action>) {
        match self.phase {
            Phase::Loading(_) => actions.push(self.stop(why.into(), true)),
            Phase::Ready if self.holders.is_empty() => actions.push(self.stop(why.into(), false)),
            Phase::Ready => self.phase = Phase::Draining(why.into()),
            Phase::Draining(_) | Phase::Stopping(_) | Phase::Stuck => {}
        }
    }

    pub(super) fn stuck_text(&self) -> String {
        format!(
            "process {} was killed but has not ended, and keeps its memory. A driver or a disk has hung",
            self.pid.unwrap_or_default()
        )
    }

    fn stop(&mut self, why: String, at_once: bool) -> Action {
        self.phase = Phase::Stopping(why.clone());
        self.shrink_by = None;
        Action::Stop {
            worker: self.id,
            cause: why,
            at_once,
        }
    }
}
