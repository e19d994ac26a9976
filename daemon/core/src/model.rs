//! The state of one model and of its workers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use berth_api::ModelOrigin;
use berth_config::{LoadTrigger, ModelConfig, Setup};
use berth_plan::{Planned, Survey};
use berth_protocol::{Counts, LiveSettings, PinStats, RequestDefaults};

use crate::{CallerId, FileStamp, NamedSpec, Surveyed, WorkerId};

pub struct Model {
    pub name: String,
    pub config: ModelConfig,
    pub origin: ModelOrigin,
    /// No longer in the config or the store. It is forgotten once its workers have ended.
    pub removed: bool,
    /// Why it is to get a worker even if no caller waits for one.
    pub load_reason: Option<LoadReason>,
    pub waiters: Vec<Waiter>,
    /// Callers who wait for its workers to end.
    pub unloaders: Vec<CallerId>,
    pub load_state: LoadState,
    /// Good for as long as the files keep their stamp.
    pub surveyed: Option<Surveyed>,
    pub missing: Option<MissingDevice>,
    pub failure: Option<Failure>,
    /// Of its last worker that was ready, for as long as it is to stay loaded.
    pub last_ready: Option<(Setup, Arc<RequestDefaults>)>,
    /// While `config` holds earlier settings than the config file's.
    pub fallback: Option<Fallback>,
    /// Oldest first. At most one is ready and one is loading; the others are on their way out.
    pub workers: Vec<Worker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadReason {
    /// The config says `at-start`, or a load waits for a device.
    FirstLoad,
    /// Its worker was started under settings that no longer hold.
    Replacement,
    /// It was loaded until its worker died or the daemon stopped. Lower turns come back first.
    Restore { turn: usize },
}

pub struct Waiter {
    pub caller: CallerId,
    pub since: Instant,
    pub is_operator: bool,
}

/// How far a model has come towards its next worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadState {
    Idle,
    /// Until that time, models that are to be restored after it wait for it.
    Surveying(Instant),
    /// Surveyed, and waiting to load. The id that its worker will have is its place in the queue.
    Queued(WorkerId),
}

/// Why a load waits for a device, and when to probe again.
pub struct MissingDevice {
    pub reason: String,
    pub since: Instant,
    pub retry_at: Instant,
}

pub struct Fallback {
    /// What the config says.
    pub wanted: ModelConfig,
    pub cause: String,
}

pub struct Failure {
    pub cause: String,
    pub kind: FailureKind,
    /// Failures in a row.
    pub count: u32,
    pub retry_at: Instant,
    /// Of the files that failed. Others may be tried at once.
    pub stamp: Option<FileStamp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    DiedServing,
    DiedLoading,
    /// Another try is likely to end the same way, so nobody waits for it.
    CannotLoad,
}

#[derive(Clone)]
pub struct Worker {
    pub id: WorkerId,
    pub state: WorkerState,
    pub pid: Option<u32>,
    /// What it was started under, or later settings that would start it just the same.
    pub setup: Setup,
    /// Those that were last given for its file: another file's template would garble its prompts.
    pub defaults: Arc<RequestDefaults>,
    pub survey: Arc<Survey>,
    pub planned: Planned,
    pub pins: PinStats,
    pub counts: Counts,
    /// Those whose requests it has.
    pub callers: BTreeSet<CallerId>,
    pub started: Instant,
    pub last_used: Instant,
    /// The live settings that it was sent last.
    pub live: LiveSettings,
    /// When it has to have given back the part of its lease that it was asked for.
    pub shrink_by: Option<Instant>,
}

/// The texts say why the worker goes.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerState {
    Loading(f32),
    Ready,
    Draining(String),
    Stopping(String),
    /// Killed, but held in the kernel by a driver or a disk. It keeps its memory, and nothing
    /// waits for it.
    Stuck,
}

impl Model {
    pub fn new(name: &str, config: ModelConfig, origin: ModelOrigin) -> Self {
        Self {
            name: name.into(),
            load_reason: (config.load == LoadTrigger::AtStart).then_some(LoadReason::FirstLoad),
            config,
            origin,
            removed: false,
            waiters: Vec::new(),
            unloaders: Vec::new(),
            load_state: LoadState::Idle,
            surveyed: None,
            missing: None,
            failure: None,
            last_ready: None,
            fallback: None,
            workers: Vec::new(),
        }
    }

    pub fn named_spec(&self) -> NamedSpec {
        let (name, spec) = (self.name.clone(), self.config.setup.spec.clone());
        NamedSpec { name, spec }
    }

    pub fn is_surveying(&self) -> bool {
        matches!(self.load_state, LoadState::Surveying(_))
    }

    pub fn is_needed(&self) -> bool {
        self.load_reason.is_some() || !self.waiters.is_empty()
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
    pub fn serves_old_settings(&self) -> bool {
        self.serving()
            .is_some_and(|worker| self.is_outdated(worker))
    }

    /// Whether it needs a worker and may start one: never two with the same settings.
    pub fn lacks_worker(&self) -> bool {
        self.is_needed() && self.living().all(|worker| self.is_outdated(worker))
    }

    /// Requests that its workers have.
    pub fn active(&self) -> usize {
        self.workers.iter().map(|worker| worker.callers.len()).sum()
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
        matches!(self.state, WorkerState::Loading(_))
    }

    pub fn is_ready(&self) -> bool {
        self.state == WorkerState::Ready
    }

    pub fn is_leaving(&self) -> bool {
        !self.is_loading() && !self.is_ready()
    }

    /// Whether it takes new leases and live settings now.
    pub fn takes_updates(&self) -> bool {
        matches!(self.state, WorkerState::Ready | WorkerState::Draining(_))
    }

    pub fn is_stuck(&self) -> bool {
        self.state == WorkerState::Stuck
    }

    pub fn is_idle(&self) -> bool {
        self.is_ready() && self.callers.is_empty()
    }
}
