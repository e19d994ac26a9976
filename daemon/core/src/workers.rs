//! Running workers: what they report, their leases, and their end.

use std::time::Duration;

use berth_api::Rejection;
use berth_protocol::WorkerEvent;

use crate::model::{FailureKind, Model, Worker, WorkerState};
use crate::{Action, Core, CoreReply, WorkerExit, WorkerId, WorkerReport, WorkerStop};

/// Far longer than a worker takes to unlock even a whole host's memory.
const SHRINK_WAIT: Duration = Duration::from_secs(120);
pub const REPLACED: &str = "its settings have changed";

impl Core {
    pub(crate) fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.models.values().flat_map(|model| &model.workers)
    }

    pub(crate) fn reported(&mut self, id: WorkerId, report: WorkerReport) {
        let Some((index, model)) = self.models.values_mut().find_map(|model| {
            let index = model.workers.iter().position(|worker| worker.id == id)?;
            Some((index, model))
        }) else {
            return;
        };
        let worker = &mut model.workers[index];
        let is_loading = worker.is_loading();
        match report {
            WorkerReport::Started(pid) => worker.pid = Some(pid),
            WorkerReport::Sent(WorkerEvent::Loading(share)) if is_loading => {
                worker.state = WorkerState::Loading(share)
            }
            WorkerReport::Sent(WorkerEvent::Ready(usage)) => {
                worker.planned = worker.planned.measured(&usage);
                self.ledger.correct(id, &worker.planned);
                self.ledger.mark_ready(id);
                model.last_ready = Some((worker.setup.clone(), worker.defaults.clone()));
                if is_loading {
                    let (name, took) = (&model.name, self.now - worker.started);
                    tracing::info!(model = name, "{name} is ready after {took:.1?}");
                    worker.state = WorkerState::Ready;
                    worker.last_used = self.now;
                    model.load_reason = None;
                    model
                        .failure
                        .take_if(|failure| failure.kind == FailureKind::CannotLoad);
                    for older in &mut model.workers[..index] {
                        older.retire(REPLACED, &mut self.actions);
                    }
                    self.probe_again();
                }
            }
            WorkerReport::Sent(WorkerEvent::Counts(counts)) => worker.counts = counts,
            WorkerReport::Sent(WorkerEvent::Pins(pins)) => worker.pins = pins,
            WorkerReport::Sent(WorkerEvent::Updated(pins)) => {
                worker.pins = pins;
                worker.shrink_by = None;
                self.leases.acknowledge(id);
            }
            WorkerReport::Answered if worker.setup == model.config.setup => model.failure = None,
            WorkerReport::Answered | WorkerReport::Sent(_) => {}
            WorkerReport::Stuck(cause) => {
                let mut worker = model.workers.remove(index);
                let was_sudden = true;
                let exit = WorkerExit { cause, was_sudden };
                model.worker_exited(&worker, exit, self.now, &mut self.actions);
                (worker.state, worker.shrink_by) = (WorkerState::Stuck, None);
                model.workers.insert(index, worker);
            }
            WorkerReport::Ended(exit) => {
                let worker = model.workers.remove(index);
                model.worker_exited(&worker, exit, self.now, &mut self.actions);
                self.release(id);
            }
        }
        self.pin_peak = self.pin_peak.max(self.pinned());
    }

    pub(crate) fn pinned(&self) -> u64 {
        self.workers()
            .map(|worker| worker.pins.pinned.total())
            .sum()
    }

    /// Call it only when no process has the memory.
    pub(crate) fn release(&mut self, worker: WorkerId) {
        self.ledger.release(worker);
        self.leases.release(worker);
        self.probe_again();
    }

    pub(crate) fn stop_finished_workers(&mut self) {
        let is_past = |deadline| matches!(deadline, Some(at) if self.now >= at);
        for model in self.models.values_mut() {
            if is_past(model.idle_deadline()) {
                model.load_reason = None;
                model.retire("it was idle", &mut self.actions);
            }
            for worker in &mut model.workers {
                if let WorkerState::Draining(why) = &worker.state
                    && (worker.callers.is_empty() || is_past(self.stop_by))
                {
                    self.actions.push(worker.stop(why.clone(), false));
                } else if is_past(worker.shrink_by) {
                    // Its state stays, so that its end counts as a failure.
                    worker.shrink_by = None;
                    let cause = format!(
                        "its worker did not give back pinned memory within {SHRINK_WAIT:?}"
                    );
                    let at_once = true;
                    self.actions
                        .push(Action::Stop(worker.id, WorkerStop { cause, at_once }));
                }
            }
            model.answer_unloaders(&mut self.actions);
        }
    }

    /// Sends each worker its lease and its settings, where they have changed.
    pub(crate) fn update_workers(&mut self) {
        for model in self.models.values() {
            let awaits_lease = self
                .admissions
                .values()
                .any(|next| next.is_leasing(&model.name));
            let mut limit = model.config.pinning.limit;
            for (index, worker) in model.workers.iter().enumerate() {
                let (mut demand, held) = (worker.pins.demand, self.leases.may_lock(worker.id));
                // A policy's `pin` is for the whole model, so a worker makes way for its successor.
                if limit.is_some() && (awaits_lease || index + 1 < model.workers.len()) {
                    demand.max = demand.min;
                }
                if worker.is_stuck() {
                    (demand.min, demand.max) = (held, held);
                }
                let own_limit = limit.filter(|_| !worker.is_stuck());
                self.leases.claim(worker.id, demand, own_limit);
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
                if worker.takes_updates() && self.leases.is_shrinking(worker.id) {
                    worker.shrink_by.get_or_insert(self.now + SHRINK_WAIT);
                }
            }
        }
    }
}

impl Model {
    pub(crate) fn retire(&mut self, why: &str, actions: &mut Vec<Action>) {
        for worker in &mut self.workers {
            worker.retire(why, actions);
        }
    }

    fn answer_unloaders(&mut self, actions: &mut Vec<Action>) {
        // A request that came during the drain may have brought a new worker.
        if self.living().any(Worker::is_leaving) {
            return;
        }
        for caller in self.unloaders.drain(..) {
            let reply = match self.workers.iter().find(|worker| worker.is_stuck()) {
                Some(stuck) => Err(Rejection::Failed(stuck.stuck_text())),
                None => Ok(CoreReply::Done),
            };
            actions.push(Action::Reply(caller, reply));
        }
    }
}

impl Worker {
    /// It gets no new requests, and stops after its last.
    pub(crate) fn retire(&mut self, why: &str, actions: &mut Vec<Action>) {
        match self.state {
            WorkerState::Loading(_) => actions.push(self.stop(why.into(), true)),
            WorkerState::Ready if self.callers.is_empty() => {
                actions.push(self.stop(why.into(), false))
            }
            WorkerState::Ready => self.state = WorkerState::Draining(why.into()),
            WorkerState::Draining(_) | WorkerState::Stopping(_) | WorkerState::Stuck => {}
        }
    }

    pub(crate) fn stuck_text(&self) -> String {
        format!(
            "process {} was killed but has not ended, and keeps its memory. A driver or a disk has hung",
            self.pid.unwrap_or_default()
        )
    }

    fn stop(&mut self, cause: String, at_once: bool) -> Action {
        self.state = WorkerState::Stopping(cause.clone());
        self.shrink_by = None;
        Action::Stop(self.id, WorkerStop { cause, at_once })
    }
}
