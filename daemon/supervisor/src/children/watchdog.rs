//! Measures how long a child has given no sign of life.

use std::time::Duration;

use berth_protocol::HEARTBEAT_INTERVAL;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// Counts ticks, so that a time in which the supervisor itself stood still does not count.
pub struct Silence {
    ticks: Interval,
    length: Duration,
}

impl Silence {
    pub fn new() -> Self {
        let mut ticks = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            ticks,
            length: Duration::ZERO,
        }
    }

    pub fn end(&mut self) {
        self.length = Duration::ZERO;
    }

    /// Returns the limit once the silence is longer. Safe to cancel.
    pub async fn outlasts(&mut self, limit: impl Fn() -> Duration) -> Duration {
        while self.length <= limit() {
            self.ticks.tick().await;
            self.length += HEARTBEAT_INTERVAL;
        }
        limit()
    }
}
