//! Plays the core's surroundings: devices, children and time. After every event it checks what must
//! always hold.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use berth_api::{ModelState, ModelStatus, PinnedBy, Rejection};
use berth_config::{Config, HostLimits, Source};
use berth_plan::{DeviceAddress, PinDemand, Placement, Usage};
use berth_protocol::{Load, PinStats};

use super::mock_jobs::{CARD_MEMORY, CONTEXT_BYTES};
use crate::model::Model;
use crate::*;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// Every worker would pin this much.
const MAXIMUM_LEASE: u64 = 300 * MIB;

/// A config with these models. A file's name is its size in MiB.
pub fn models(models: &[(&str, u64)]) -> String {
    models
        .iter()
        .map(|(name, mib)| format!("models.{name}.path = \"{mib}\"\n"))
        .collect()
}

pub fn parse(config: &str) -> Config {
    let source = Source::find(Some("/etc/berth/berth.toml".as_ref()));
    source.parse(config).unwrap()
}

pub struct World {
    pub core: Core,
    now: Instant,
    pub cards: u32,
    /// What other programs hold of each card.
    pub taken: u64,
    /// By how many hundredths real weights pass the survey's.
    pub surplus: u64,
    pub stamp: u64,
    pub loads_fail: bool,
    pub tokenizers_fail: bool,
    pub tokenizer_checks: usize,
    pub probes: usize,
    /// What the core has asked for and is not yet done.
    pub pending: VecDeque<PendingWork>,
    pub processes: BTreeMap<WorkerId, Process>,
    pub spawned: usize,
    /// What a restart would find on disk.
    pub saved: Vec<SavedModel>,
    pub replies: BTreeMap<CallerId, Result<CoreReply, Rejection>>,
    /// The callers who have not left.
    pub present: Vec<CallerId>,
    next_caller: u64,
    /// The most that may be locked: the cap, or an earlier one until the workers have caught up.
    lock_limit: u64,
}

pub enum PendingWork {
    Survey(NamedSpec, Option<FileStamp>),
    CheckTokenizer(NamedSpec, FileStamp),
    Probe(Option<String>),
    DryRun(WorkerId, Usage),
    /// The worker does the next thing that it was told.
    Run(WorkerId),
}

pub struct Process {
    pub model: String,
    pub placement: Placement,
    pub usage: Usage,
    pub locked: u64,
    is_stuck: bool,
    commands: VecDeque<Command>,
}

enum Command {
    Load,
    Update(u64),
    Stop,
}

impl World {
    pub fn new(config: &str) -> Self {
        let now = Instant::now();
        let core = Core::new(parse(config), HostLimits::unrestricted(64 * GIB), now);
        let mut world = Self {
            lock_limit: core.pin_cap(),
            core,
            now,
            cards: 1,
            taken: 0,
            surplus: 0,
            stamp: 0,
            loads_fail: false,
            tokenizers_fail: false,
            tokenizer_checks: 0,
            probes: 0,
            pending: VecDeque::new(),
            processes: BTreeMap::new(),
            spawned: 0,
            saved: Vec::new(),
            replies: BTreeMap::new(),
            present: Vec::new(),
            next_caller: 0,
        };
        world.tell(Event::Tick);
        world
    }

    pub fn tell(&mut self, event: Event) {
        for action in self.core.handle(event, self.now) {
            self.note(action);
        }
        let locked: u64 = self.processes.values().map(|process| process.locked).sum();
        self.lock_limit = self.lock_limit.max(self.core.pin_cap());
        assert!(locked <= self.lock_limit, "{locked} bytes are locked");
        if self
            .processes
            .values()
            .all(|process| process.commands.is_empty())
            && locked <= self.core.pin_cap()
        {
            self.lock_limit = self.core.pin_cap();
        }
        let booked = self.core.ledger().workers();
        assert!(
            self.processes.keys().all(|id| booked.contains(id)),
            "a process has no booking"
        );
    }

    pub fn ask(&mut self, request: CoreRequest) -> CallerId {
        self.next_caller += 1;
        let caller = CallerId(self.next_caller);
        self.present.push(caller);
        self.tell(Event::Request(caller, request));
        caller
    }

    /// A request that holds its model until it leaves. Everything that needs no waiting is done.
    pub fn request(&mut self, model: &str) -> CallerId {
        let caller = self.ask(CoreRequest::Answer(model.into()));
        self.settle();
        caller
    }

    /// A request that must be granted, and is over a second later.
    #[track_caller]
    pub fn answer(&mut self, model: &str) {
        let caller = self.request(model);
        assert!(self.is_granted(caller), "{:?}", self.replies.get(&caller));
        self.leave(caller);
        self.pass(1);
    }

    pub fn leave(&mut self, caller: CallerId) {
        self.present.retain(|&other| other != caller);
        self.tell(Event::Leave(caller));
    }

    pub fn reconfigure(&mut self, config: &str) -> Result<Reconfigured, Rejection> {
        let outcome = self.core.reconfigure(parse(config), &[]);
        self.tell(Event::Tick);
        outcome
    }

    pub fn is_granted(&self, caller: CallerId) -> bool {
        matches!(self.replies.get(&caller), Some(Ok(CoreReply::Granted(_))))
    }

    #[track_caller]
    pub fn rejection(&self, caller: CallerId) -> String {
        self.replies[&caller].as_ref().unwrap_err().to_string()
    }

    pub fn model(&self, name: &str) -> ModelStatus {
        self.core.model_status(name).unwrap()
    }

    pub fn ready(&self) -> Vec<String> {
        let models = self.core.status().models.into_iter();
        models
            .filter(|model| model.state == ModelState::Ready)
            .map(|model| model.name)
            .collect()
    }

    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            if self.pending.is_empty() {
                return;
            }
            self.finish(0);
        }
        panic!("the core never comes to rest");
    }

    /// Lets time pass, with ticks only where the core has asked for them.
    pub fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.settle();
        while let Some(deadline) = self
            .core
            .next_deadline()
            .filter(|&deadline| deadline <= end)
        {
            self.now = deadline;
            self.tell(Event::Tick);
            self.settle();
        }
        self.now = end;
    }

    /// Lets time pass while no pending work gets done.
    pub fn stall(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.tell(Event::Tick);
    }

    pub fn kill(&mut self, id: WorkerId) {
        self.end(id, "its worker was killed", true);
    }

    fn end(&mut self, id: WorkerId, cause: &str, was_sudden: bool) {
        self.processes.remove(&id);
        let cause = cause.into();
        self.tell(Event::Worker(
            id,
            WorkerReport::Ended(WorkerExit { cause, was_sudden }),
        ));
    }

    /// The process stays, and does nothing more until it is killed again.
    pub fn wedge(&mut self, id: WorkerId) {
        if !std::mem::replace(&mut self.processes.get_mut(&id).unwrap().is_stuck, true) {
            self.tell(Event::Worker(
                id,
                WorkerReport::Stuck("its worker hung".into()),
            ));
        }
    }

    pub fn free_stuck(&mut self) {
        while let Some((&id, _)) = self.processes.iter().find(|(_, it)| it.is_stuck) {
            self.kill(id);
        }
    }

    /// Oldest first.
    pub fn workers(&self, model: &str) -> Vec<WorkerId> {
        let own = self.processes.iter().filter(|(_, it)| it.model == model);
        own.map(|(&id, _)| id).collect()
    }

    #[track_caller]
    pub fn worker(&self, model: &str) -> WorkerId {
        let workers = self.workers(model);
        assert_eq!(workers.len(), 1);
        workers[0]
    }

    /// Does pending work until one more worker has been started, which has then yet to load.
    #[track_caller]
    pub fn until_spawn(&mut self) -> WorkerId {
        let before = self.spawned;
        while self.spawned == before {
            self.finish(0);
        }
        *self.processes.keys().last().unwrap()
    }

    pub fn finish(&mut self, index: usize) {
        let event = match self.pending.remove(index).unwrap() {
            PendingWork::Survey(model, unless) => {
                let outcome = self.survey(&model.spec, unless);
                Event::Surveyed(model, outcome)
            }
            PendingWork::CheckTokenizer(model, stamp) => {
                self.tokenizer_checks += 1;
                let outcome = match self.tokenizers_fail {
                    true => Err("its tokenizer is unknown".into()),
                    false => Ok(()),
                };
                Event::TokenizerChecked(model, stamp, outcome)
            }
            PendingWork::Probe(remote) => {
                self.probes += 1;
                Event::Probed(self.probe(remote))
            }
            PendingWork::DryRun(id, usage) => Event::DryRunEnded(id, Ok(usage)),
            PendingWork::Run(id) => return self.run(id),
        };
        self.tell(event);
    }

    fn note(&mut self, action: Action) {
        match action {
            Action::Reply(caller, reply) => {
                assert!(self.replies.insert(caller, reply).is_none(), "two replies")
            }
            Action::Survey(model, unless) => {
                self.pending.push_back(PendingWork::Survey(model, unless))
            }
            Action::CheckTokenizer(model, stamp) => self
                .pending
                .push_back(PendingWork::CheckTokenizer(model, stamp)),
            Action::Probe(remote) => self.pending.push_back(PendingWork::Probe(remote)),
            Action::DryRun(id, NamedSpec { spec, .. }, placement) => self.pending.push_back(
                PendingWork::DryRun(id, self.usage(&spec.parts.main, &placement)),
            ),
            Action::Spawn {
                worker,
                model,
                load,
                ..
            } => self.spawn(worker, model, *load),
            Action::Save(models) => self.saved = models,
            Action::Update(id, live) => self.command(id, Command::Update(live.lease)),
            Action::Stop(worker, WorkerStop { at_once, .. }) => {
                let holds_it =
                    |caller| self.replies.get(caller) == Some(&Ok(CoreReply::Granted(worker)));
                assert!(
                    at_once || self.core.is_stopping() || !self.present.iter().any(holds_it),
                    "a busy worker is stopped"
                );
                if at_once {
                    self.processes.get_mut(&worker).unwrap().commands.clear();
                }
                self.command(worker, Command::Stop);
            }
        }
    }

    fn spawn(
        &mut self,
        id: WorkerId,
        model: String,
        Load {
            spec,
            placement,
            live,
            ..
        }: Load,
    ) {
        assert!(live.lease >= placement.pin.min && live.lease % 4096 == 0);
        let Model {
            config, workers, ..
        } = &self.core.models[&model];
        let mut others = workers.iter().filter(|it| it.id != id && !it.is_stuck());
        assert!(
            others.all(|other| other.setup != config.setup && !other.is_loading()),
            "{model} is started twice"
        );
        let usage = self.usage(&spec.parts.main, &placement);
        for (device, used) in placement.devices.iter().zip(&usage.devices) {
            let in_use = self.in_use(&device.address);
            assert!(
                in_use == 0 || matches!(device.address, DeviceAddress::Local { .. }),
                "a lent device is shared"
            );
            assert!(
                in_use + used.weights + CONTEXT_BYTES + self.taken <= CARD_MEMORY,
                "out of memory"
            );
        }
        self.processes.insert(
            id,
            Process {
                model,
                placement,
                usage,
                locked: live.lease,
                is_stuck: false,
                commands: VecDeque::new(),
            },
        );
        self.spawned += 1;
        self.command(id, Command::Load);
    }

    fn command(&mut self, id: WorkerId, command: Command) {
        self.processes
            .get_mut(&id)
            .unwrap()
            .commands
            .push_back(command);
        self.pending.push_back(PendingWork::Run(id));
    }

    fn run(&mut self, id: WorkerId) {
        let Some(process) = self.processes.get_mut(&id).filter(|it| !it.is_stuck) else {
            return;
        };
        let stats = |process: &Process| PinStats {
            pinned: PinnedBy {
                weights: process.locked,
                ..PinnedBy::default()
            },
            demand: PinDemand {
                max: MAXIMUM_LEASE,
                ..process.placement.pin
            },
            note: None,
        };
        let report = match process.commands.pop_front() {
            Some(Command::Load) if !self.loads_fail => {
                let (pins, usage) = (stats(process), process.usage.clone());
                self.tell(Event::Worker(
                    id,
                    WorkerReport::Sent(berth_protocol::WorkerEvent::Pins(pins)),
                ));
                WorkerReport::Sent(berth_protocol::WorkerEvent::Ready(usage))
            }
            Some(Command::Update(lease)) => {
                process.locked = lease;
                WorkerReport::Sent(berth_protocol::WorkerEvent::Updated(stats(process)))
            }
            Some(Command::Load | Command::Stop) => {
                return self.end(id, "its worker gave up", false);
            }
            None => return,
        };
        self.tell(Event::Worker(id, report));
    }
}
