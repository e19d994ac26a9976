//! Reports progress no faster than people can read it.

use std::time::{Duration, Instant};

use berth_api::PullProgress;

const PAUSE: Duration = Duration::from_millis(100);

pub struct Progress<'a> {
    report: &'a mut dyn FnMut(PullProgress),
    step: String,
    last: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(report: &'a mut dyn FnMut(PullProgress)) -> Self {
        Self {
            report,
            step: String::new(),
            last: Instant::now(),
        }
    }

    pub fn begin(&mut self, step: String, total: u64) {
        self.step = step;
        self.send(0, total);
    }

    pub fn update(&mut self, done: u64, total: u64) {
        if done == total || self.last.elapsed() >= PAUSE {
            self.send(done, total);
        }
    }

    fn send(&mut self, done: u64, total: u64) {
        self.last = Instant::now();
        (self.report)(PullProgress {
            step: self.step.clone(),
            done,
            total,
        });
    }
}
