//! What the core knows about one model.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use berth_api::Origin;
use berth_engine::protocol::{Stats, Tuning};
use berth_plan::Planned;

use super::{FileStamp, Subject, Surveyed, Ticket, WorkerId};
use crate::config::{LoadMode, ModelConfig, Pinning};

const FIRST_BACK_OFF: Duration = Duration::from_secs(2);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(120);

pub struct Model {
    pub config: ModelConfig,
    pub origin: Origin,
    /// No longer in the config or the store. It is forgotten once its worker has ended.
    pub removed: bool,
    /// To be loaded even if no caller waits for it.
    pub wanted: bool,
    /// New settings have ended its worker, and the next one is not ready yet.
    pub replacing: bool,
    pub waiters: Vec<Waiter>,
    /// Callers who wait for its worker to end.
    pub unloaders: Vec<Ticket>,
    pub step: Step,
    /// Good for as long as the files keep their stamp.
    pub surveyed: Option<Surveyed>,
    pub missing: Option<Missing>,
    pub failure: Option<Failure>,
    pub worker: Option<Worker>,
}

pub struct Waiter {
    pub ticket: Ticket,
    pub since: Instant,
    pub is_operator: bool,
}

/// How far a model without a worker has come towards one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Idle,
    Surveying,
    /// Its place in the line is the id that its worker will have.
    InLine(WorkerId),
}

/// It waits for a device.
pub struct Missing {
    pub reason: String,
    pub since: Instant,
    pub retry_at: Instant,
}

pub struct Failure {
    pub cause: String,
    /// Failures in a row.
    pub count: u32,
    pub retry_at: Instant,
    /// Of the files that failed. Others may be tried at once.
    pub stamp: Option<FileStamp>,
}

pub struct Worker {
    pub id: WorkerId,
    pub phase: Phase,
    pub pid: Option<u32>,
    pub planned: Planned,
    pub stats: Stats,
    pub holders: BTreeSet<Ticket>,
    pub started: Instant,
    pub last_used: Instant,
    /// What it was told last.
    pub tuning: Tuning,
    /// When it has to have given back the part of its lease that it was asked for.
    pub shrink_by: Option<Instant>,
}

/// The texts say why the worker goes.
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Loading(f32),
    Ready,
    Draining(String),
    Stopping(String),
}

impl Model {
    pub fn new(config: ModelConfig, origin: Origin) -> Self {
        Self {
            wanted: config.load == LoadMode::AtStart,
            config,
            origin,
            removed: false,
            replacing: false,
            waiters: Vec::new(),
            unloaders: Vec::new(),
            step: Step::Idle,
            surveyed: None,
            missing: None,
            failure: None,
            worker: None,
        }
    }

    pub fn subject(&self) -> Subject {
        Subject::of(&self.config.setup)
    }

    pub fn is_needed(&self) -> bool {
        self.wanted || !self.waiters.is_empty()
    }

    /// Whether it has a worker that is not on its way out.
    pub fn is_loaded(&self) -> bool {
        self.worker
            .as_ref()
            .is_some_and(|worker| !worker.is_leaving())
    }

    /// The failure that keeps it from being tried now. An operator's load is always tried.
    pub fn backing_off(&self, now: Instant) -> Option<&Failure> {
        let insists = self.waiters.iter().any(|waiter| waiter.is_operator);
        self.failure
            .as_ref()
            .filter(|failure| now < failure.retry_at && !insists)
    }

    /// Each failure in a row doubles the time until the next try.
    pub fn record_failure(
        &mut self,
        cause: String,
        stamp: Option<FileStamp>,
        now: Instant,
    ) -> &mut Failure {
        let before = self.failure.take().filter(|failure| failure.stamp == stamp);
        let count = before.map_or(0, |failure| failure.count) + 1;
        let delay = FIRST_BACK_OFF
            .saturating_mul(2u32.saturating_pow(count - 1))
            .min(LONGEST_BACK_OFF);
        self.failure.insert(Failure {
            cause,
            count,
            retry_at: now + delay,
            stamp,
        })
    }

    pub fn stamp(&self) -> Option<FileStamp> {
        self.surveyed.as_ref().map(|surveyed| surveyed.stamp)
    }

    /// When it is unloaded for lack of use.
    pub fn idle_deadline(&self) -> Option<Instant> {
        let worker = self.worker.as_ref().filter(|worker| worker.is_idle())?;
        Some(worker.last_used + self.config.idle_unload?)
    }
}

impl Worker {
    pub fn is_leaving(&self) -> bool {
        matches!(self.phase, Phase::Draining(_) | Phase::Stopping(_))
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Ready && self.holders.is_empty()
    }
}

impl Pinning {
    pub(super) fn tuning(&self, lease: u64) -> Tuning {
        Tuning {
            lease,
            register: self.register,
            frozen: self.frozen,
        }
    }
}
