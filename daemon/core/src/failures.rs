//! Loads that fail and workers that die: who is told, and when the next try comes.

use std::time::{Duration, Instant};

use berth_api::{ModelOrigin, Rejection};

use crate::model::{Failure, FailureKind, LoadReason, Model, Worker, WorkerState};
use crate::{Action, FileStamp, WorkerExit};

const FIRST_BACK_OFF: Duration = Duration::from_secs(2);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(120);
/// A worker that has run this long is not failing again and again.
const STEADY: Duration = Duration::from_secs(60);

impl Model {
    /// The failure that keeps it from being tried now. An operator's load is always tried.
    pub(crate) fn backing_off(&self, now: Instant) -> Option<&Failure> {
        let insists = self.waiters.iter().any(|waiter| waiter.is_operator);
        self.failure
            .as_ref()
            .filter(|failure| now < failure.retry_at && !insists)
    }

    /// Whether it has lost or given up its worker, and nothing speaks against the next one. To a
    /// reload, such a model is as good as loaded.
    pub(crate) fn is_between_workers(&self) -> bool {
        let failure = self.failure.as_ref();
        let is_expected = match self.load_reason {
            Some(LoadReason::Replacement) => true,
            Some(LoadReason::Restore { .. }) => {
                failure.is_none_or(|it| it.kind != FailureKind::CannotLoad)
            }
            Some(LoadReason::FirstLoad) | None => false,
        };
        is_expected && self.missing.is_none()
    }

    /// Its load has failed.
    pub(crate) fn fail(
        &mut self,
        cause: String,
        stamp: Option<FileStamp>,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        tracing::warn!(model = self.name, "{cause}");
        if self.fall_back(&cause) {
            return;
        }
        // If the earlier settings fail too, as when their file has gone, the new ones are what to mend.
        let cause = match self.load_reason {
            Some(LoadReason::Replacement) => self
                .end_fallback()
                .inspect(|_| self.last_ready = None)
                .unwrap_or(cause),
            _ => cause,
        };
        // A model that an operator had loaded, and has now lost, keeps trying.
        let load_reason = match self.load_reason {
            Some(LoadReason::Restore { .. }) => self.load_reason,
            Some(LoadReason::Replacement) if !self.is_loaded() => {
                Some(LoadReason::Restore { turn: 0 })
            }
            _ => None,
        };
        self.abandon_load(&Rejection::Failed(cause.clone()), actions);
        self.load_reason = load_reason;
        self.record_failure(cause, FailureKind::CannotLoad, stamp, now);
        // A mistyped path should not stay in the list.
        self.removed |=
            self.origin == ModelOrigin::File && load_reason.is_none() && !self.is_loaded();
    }

    /// Records the exit of a worker, which has been taken out of `workers`.
    pub(crate) fn worker_exited(
        &mut self,
        worker: &Worker,
        WorkerExit { cause, was_sudden }: WorkerExit,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        let name = self.name.clone();
        match &worker.state {
            WorkerState::Stuck => tracing::info!(model = name, "{name}'s stuck worker has ended"),
            WorkerState::Stopping(why) => {
                tracing::info!(model = name, "a worker of {name} has ended: {why}");
                if !self.is_outdated(worker) {
                    self.failure = None;
                }
            }
            WorkerState::Loading(_) => {
                let cause = format!("{name} cannot load: {cause}");
                let before = self.failure.as_ref().map(|failure| failure.kind);
                if was_sudden && before.is_none_or(|kind| kind == FailureKind::DiedServing) {
                    tracing::warn!(model = name, "{cause}");
                    self.record_failure(cause, FailureKind::DiedLoading, self.stamp(), now);
                } else {
                    self.fail(cause, self.stamp(), now, actions);
                }
            }
            WorkerState::Draining(_) => tracing::error!(model = name, "{name} stopped: {cause}"),
            WorkerState::Ready => {
                let cause = format!("{name} stopped: {cause}");
                tracing::error!(model = name, "{cause}");
                if self.load_reason != Some(LoadReason::Replacement) {
                    self.failure.take_if(|_| now - worker.started >= STEADY);
                    self.record_failure(cause, FailureKind::DiedServing, self.stamp(), now);
                    self.load_reason = Some(LoadReason::Restore { turn: 0 });
                }
            }
        }
    }

    /// Each failure in a row doubles the time until the next try.
    fn record_failure(
        &mut self,
        cause: String,
        kind: FailureKind,
        stamp: Option<FileStamp>,
        now: Instant,
    ) {
        let before = self.failure.take().filter(|failure| failure.stamp == stamp);
        let count = before.map_or(0, |failure| failure.count) + 1;
        // One death may be bad luck.
        let delay = if count == 1 && kind != FailureKind::CannotLoad {
            Duration::ZERO
        } else {
            FIRST_BACK_OFF.saturating_mul(2u32.saturating_pow(count - 1))
        };
        self.failure = Some(Failure {
            cause,
            kind,
            count,
            retry_at: now + delay.min(LONGEST_BACK_OFF),
            stamp,
        });
    }
}
