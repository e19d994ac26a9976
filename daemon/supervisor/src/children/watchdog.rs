//! Notices that a child has sent no heartbeat for too long.

use std::time::Duration;

use berth_protocol::HEARTBEAT_INTERVAL;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// Counts ticks, so that a time in which the supervisor itself stood still does not count.
pub struct Watchdog {
    ticks: Interval,
    silence: Duration,
}

impl Watchdog {
    pub fn new() -> Self {
        let mut ticks = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            ticks,
            silence: Duration::ZERO,
        }
    }

    pub fn reset(&mut self) {
        self.silence = Duration::ZERO;
    }

    /// Returns the limit once the silence is longer. Safe to cancel.
    pub async fn expired(&mut self, limit: impl Fn() -> Duration) -> Duration {
        while self.silence <= limit() {
            self.ticks.tick().await;
            self.silence += HEARTBEAT_INTERVAL;
        }
        limit()
    }
}
