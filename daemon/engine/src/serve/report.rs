//! Keeps the supervisor up to date, and applies its new settings.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_api::PinnedBy;
use berth_experts::{Counts, Executor, Handle};
use berth_plan::PinDemand;

use crate::Error;
use crate::channel::Outbox;
use crate::protocol::{CacheStats, Event, Stats, Tuning};

const REPORT_EVERY: Duration = Duration::from_millis(250);

pub struct Reporter {
    executor: Handle,
    has_cache: bool,
    outbox: Outbox,
    /// Tokens, and the executor's counts.
    totals: Mutex<(u64, Counts)>,
    /// Held from reading the figures until they are sent, so that old ones never follow new ones.
    sent: Mutex<Stats>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends the worker from any of its threads.
pub fn fail(outbox: &Outbox, error: &Error) -> ! {
    outbox.send(&Event::Failed(error.to_string()));
    crate::channel::vanish()
}

impl Reporter {
    pub fn new(executor: &Executor, outbox: Outbox) -> Self {
        Self {
            executor: executor.handle(),
            has_cache: executor.has_cache(),
            outbox,
            totals: Mutex::default(),
            sent: Mutex::default(),
        }
    }

    pub fn count(&self, tokens: usize, counts: Counts) {
        let mut totals = lock(&self.totals);
        *totals = (totals.0 + tokens as u64, counts);
    }

    pub fn stats(&self) -> Stats {
        let (pinned, (floor, want)) = (self.executor.pinned(), self.executor.pin_demand());
        let (
            tokens,
            Counts {
                uses,
                hits,
                uploads,
                ..
            },
        ) = *lock(&self.totals);
        Stats {
            pinned: PinnedBy {
                weights: pinned.weights,
                staging: pinned.staging,
                engine: pinned.engine,
            },
            pin_demand: PinDemand { floor, want },
            pin_note: pinned.note,
            tokens,
            cache: self.has_cache.then_some(CacheStats {
                uses,
                hits,
                uploads,
            }),
        }
    }

    /// Sends the figures if they have changed.
    pub fn report(&self) {
        let mut sent = lock(&self.sent);
        let stats = self.stats();
        if std::mem::replace(&mut *sent, stats.clone()) != stats {
            self.outbox.send(&Event::Stats(stats));
        }
    }

    fn tune(&self, tuning: Tuning) {
        self.executor.set_frozen(tuning.frozen);
        if let Err(error) = self.executor.set_lease(tuning.pins()) {
            fail(&self.outbox, &error.into());
        }
        // Only now, since the end of every answer waits for this lock.
        let mut sent = lock(&self.sent);
        *sent = self.stats();
        self.outbox.send(&Event::Tuned {
            lease: tuning.lease,
            stats: sent.clone(),
        });
    }

    pub fn watch(&self, tunings: &Receiver<Tuning>) {
        loop {
            match tunings.recv_timeout(REPORT_EVERY) {
                Ok(tuning) => self.tune(tuning),
                Err(RecvTimeoutError::Timeout) => self.report(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}
