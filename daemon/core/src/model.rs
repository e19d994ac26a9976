//! What the core knows about one model.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use berth_api::Origin;
use berth_plan::{Planned, Survey};
use berth_protocol::{Counts, LiveSettings, ModelSpec, PinStats};

use super::{FileStamp, Surveyed, Ticket, WorkerId};
use berth_config::{LoadMode, ModelConfig, RequestDefaults, Setup};

pub struct Model {
    pub name: String,
    pub config: ModelConfig,
    pub origin: Origin,
    /// No longer in the config or the store. It is forgotten once its workers have ended.
    pub removed: bool,
    /// Why it is to get a worker even if no caller waits for one.
    pub wanted: Option<Want>,
    pub waiters: Vec<Waiter>,
    /// Callers who wait for its workers to end.
    pub unloaders: Vec<Ticket>,
    pub step: Step,
    /// Good for as long as the files keep their stamp.
    pub surveyed: Option<Surveyed>,
    pub missing: Option<Missing>,
    pub failure: Option<Failure>,
    /// Oldest first. At most one is ready and one is loading; the others are on their way out.
    pub workers: Vec<Worker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// The config says `at-start`, or a load waits for a device.
    Load,
    /// Its worker was started under settings that no longer hold.
    Replacement,
    /// It was loaded until its worker died or the daemon stopped. Lower turns come back first.
    Return { turn: usize },
}

pub struct Waiter {
    pub ticket: Ticket,
    pub since: Instant,
    pub is_operator: bool,
}

/// How far a model has come towards its next worker.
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
    pub kind: Setback,
    /// Failures in a row.
    pub count: u32,
    pub retry_at: Instant,
    /// Of the files that failed. Others may be tried at once.
    pub stamp: Option<FileStamp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setback {
    DiedServing,
    DiedLoading,
    /// Another try is likely to end the same way, so nobody waits for it.
    CannotLoad,
}

pub struct Worker {
    pub id: WorkerId,
    pub phase: Phase,
    pub pid: Option<u32>,
    /// What it was started under, or later settings that would start it just the same.
    pub setup: Setup,
    /// Those that were last given for its file: another file's template would garble its prompts.
    pub defaults: Arc<RequestDefaults>,
    pub survey: Arc<Survey>,
    pub planned: Planned,
    pub pins: PinStats,
    pub counts: Counts,
    pub holders: BTreeSet<Ticket>,
    pub started: Instant,
    pub last_used: Instant,
    /// What it was told last.
    pub live: LiveSettings,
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
    /// Killed, but held in the kernel by a driver or a disk. It keeps its memory, and nothing
    /// waits for it.
    Stuck,
}

impl Model {
    pub fn new(name: &str, config: ModelConfig, origin: Origin) -> Self {
        Self {
            name: name.into(),
            wanted: (config.load == LoadMode::AtStart).then_some(Want::Load),
            config,
            origin,
            removed: false,
            waiters: Vec::new(),
            unloaders: Vec::new(),
            step: Step::Idle,
            surveyed: None,
            missing: None,
            failure: None,
            workers: Vec::new(),
        }
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.config.setup.spec
    }

    pub fn is_needed(&self) -> bool {
        self.wanted.is_some() || !self.waiters.is_empty()
    }

    /// Its workers that are not on their way out.
    pub fn staying(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| !worker.is_leaving())
    }

    /// Its workers that still run.
    pub fn living(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| !worker.is_stuck())
    }

    pub fn is_loaded(&self) -> bool {
        self.staying().next().is_some()
    }

    /// The worker that takes new requests.
    pub fn serving(&self) -> Option<&Worker> {
        self.workers.iter().find(|worker| worker.is_ready())
    }

    pub fn is_outdated(&self, worker: &Worker) -> bool {
        worker.setup != self.config.setup
    }

    /// Whether it still answers with settings that no longer hold.
    pub fn lags(&self) -> bool {
        self.serving()
            .is_some_and(|worker| self.is_outdated(worker))
    }

    /// Whether it needs a worker and may start one: never two with the same settings.
    pub fn lacks_worker(&self) -> bool {
        self.is_needed() && self.living().all(|worker| self.is_outdated(worker))
    }

    /// Requests that its workers have.
    pub fn active(&self) -> usize {
        self.workers.iter().map(|worker| worker.holders.len()).sum()
    }

    pub fn stamp(&self) -> Option<FileStamp> {
        self.surveyed.as_ref().map(|surveyed| surveyed.stamp)
    }

    /// When it is unloaded for lack of use.
    pub fn idle_deadline(&self) -> Option<Instant> {
        let worker = self.serving().filter(|worker| worker.is_idle())?;
        Some(worker.last_used + self.config.idle_unload?)
    }
}

impl Worker {
    pub fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Loading(_))
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    pub fn is_leaving(&self) -> bool {
        !self.is_loading() && !self.is_ready()
    }

    /// Whether it takes new leases now.
    pub fn listens(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Draining(_))
    }

    pub fn is_stuck(&self) -> bool {
        self.phase == Phase::Stuck
    }

    pub fn is_idle(&self) -> bool {
        self.is_ready() && self.holders.is_empty()
    }
}
