//! Running workers: what they report, their leases, and their end.

use std::time::Duration;

use berth_engine::protocol::Stats;

use super::leases::Claim;
use super::model::{Model, Phase, Worker};
use super::{Action, Core, Reply, Report, WorkerId};
use crate::config::LoadMode;

/// A worker answers between two steps of the engine, and no step takes this long.
const SHRINK_WAIT: Duration = Duration::from_secs(120);
/// A worker that has served this long is not failing again and again.
const STEADY: Duration = Duration::from_secs(60);

impl Core {
    pub(super) fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.models
            .values()
            .filter_map(|model| model.worker.as_ref())
    }

    pub(super) fn reported(&mut self, id: WorkerId, report: Report) {
        let has_it = |model: &Model| model.worker.as_ref().is_some_and(|worker| worker.id == id);
        let Some((name, model)) = self.models.iter_mut().find(|(_, model)| has_it(model)) else {
            return;
        };
        let Some(worker) = &mut model.worker else {
            return;
        };
        let is_loading = matches!(worker.phase, Phase::Loading(_));
        match report {
            Report::Started { pid } => worker.pid = Some(pid),
            Report::Loading(share) if is_loading => worker.phase = Phase::Loading(share),
            Report::Loading(_) => {}
            Report::Ready { usage, stats } => {
                worker.planned = worker.planned.measured(&usage);
                self.ledger.correct(id, &worker.planned);
                worker.stats = stats;
                if is_loading {
                    tracing::info!(
                        model = name,
                        "ready after {:.1?}",
                        self.now - worker.started
                    );
                    worker.phase = Phase::Ready;
                    worker.last_used = self.now;
                    (model.wanted, model.replacing) = (false, false);
                }
            }
            Report::Stats(stats) => worker.stats = stats,
            Report::Tuned(stats) => {
                worker.stats = stats;
                worker.shrink_by = None;
                self.leases.acknowledge(id);
            }
            Report::Ended(cause) => {
                let name = name.clone();
                self.ended(&name, &cause);
            }
        }
        self.pin_peak = self.pin_peak.max(self.pinned());
    }

    pub(super) fn pinned(&self) -> u64 {
        self.workers()
            .map(|worker| worker.stats.pinned.total())
            .sum()
    }

    fn ended(&mut self, name: &str, cause: &str) {
        let Some(model) = self.models.get_mut(name) else {
            return;
        };
        let Some(worker) = model.worker.take() else {
            return;
        };
        match &worker.phase {
            Phase::Stopping(why) => {
                tracing::info!(model = name, "unloaded: {why}");
                model.failure = None;
            }
            Phase::Loading(_) => {
                let cause = format!("{name} cannot load: {cause}");
                model.fail(cause, model.stamp(), self.now, &mut self.actions);
            }
            Phase::Draining(_) => tracing::error!("{name} stopped: {cause}"),
            Phase::Ready => {
                tracing::error!("{name} stopped: {cause}");
                model
                    .failure
                    .take_if(|_| self.now - worker.started >= STEADY);
                let failure = model.record_failure(
                    format!("{name} stopped: {cause}"),
                    model.stamp(),
                    self.now,
                );
                // One death may be bad luck.
                if failure.count == 1 {
                    failure.retry_at = self.now;
                }
                model.wanted = model.config.load == LoadMode::AtStart;
            }
        }
        let unloaders = model.unloaders.drain(..);
        self.actions
            .extend(unloaders.map(|ticket| Action::Reply(ticket, Ok(Reply::Done))));
        self.release(worker.id);
    }

    /// Call it only when no process has the memory.
    pub(super) fn release(&mut self, worker: WorkerId) {
        self.ledger.release(worker);
        self.leases.release(worker);
        if let Some(admission) = &mut self.admission {
            admission.probe_again();
        }
    }

    pub(super) fn stop_finished_workers(&mut self) {
        let is_past = |deadline| matches!(deadline, Some(at) if self.now >= at);
        for model in self.models.values_mut() {
            if is_past(model.idle_deadline()) {
                model.retire("it was idle", &mut self.actions);
            }
            let Some(worker) = &mut model.worker else {
                continue;
            };
            if let Phase::Draining(why) = &worker.phase
                && (worker.holders.is_empty() || is_past(self.stop_by))
            {
                self.actions.push(worker.stop(why.clone(), false));
            } else if is_past(worker.shrink_by) {
                // Its phase stays, so that its end counts as a failure.
                worker.shrink_by = None;
                let cause =
                    format!("its worker did not give back pinned memory within {SHRINK_WAIT:?}");
                self.actions.push(Action::Stop {
                    worker: worker.id,
                    cause,
                    at_once: true,
                });
            }
        }
    }

    /// Sends each worker its lease and its settings, where they have changed.
    pub(super) fn tune_workers(&mut self) {
        for model in self.models.values() {
            if let Some(Worker {
                id,
                stats: Stats { pin_demand, .. },
                ..
            }) = model.worker
            {
                self.leases.claim(
                    id,
                    Claim {
                        demand: pin_demand,
                        limit: model.config.pinning.limit,
                    },
                );
            }
        }
        let changes = self.leases.rebalance();
        for model in self.models.values_mut() {
            let Some(worker) = &mut model.worker else {
                continue;
            };
            let tuning = model.config.pinning.tuning(self.leases.lease(worker.id));
            if tuning != worker.tuning {
                if !changes.iter().any(|&(changed, _)| changed == worker.id) {
                    self.leases.repeat(worker.id);
                }
                worker.tuning = tuning;
                self.actions.push(Action::Tune(worker.id, tuning));
            }
            let listens = matches!(worker.phase, Phase::Ready | Phase::Draining(_));
            if listens && self.leases.is_shrinking(worker.id) {
                worker.shrink_by.get_or_insert(self.now + SHRINK_WAIT);
            }
        }
    }
}

impl Model {
    /// Its worker gets no new requests, and stops after its last.
    pub(super) fn retire(&mut self, why: &str, actions: &mut Vec<Action>) {
        let Some(worker) = &mut self.worker else {
            return;
        };
        match worker.phase {
            Phase::Loading(_) => actions.push(worker.stop(why.into(), true)),
            Phase::Ready if worker.holders.is_empty() => {
                actions.push(worker.stop(why.into(), false))
            }
            Phase::Ready => worker.phase = Phase::Draining(why.into()),
            Phase::Draining(_) | Phase::Stopping(_) => {}
        }
    }
}

impl Worker {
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
