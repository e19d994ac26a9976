//! Plays the core's surroundings: devices, children and time. At every step it checks what must
//! always hold.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use berth_api::{ModelState, ModelStatus, PinnedBy, Rejection};
use berth_plan::{DeviceAddress, PinDemand, Placement, Usage};
use berth_protocol::{Load, ModelSpec, PinStats};

use super::findings::{CARD_MEMORY, CONTEXT_BYTES};
use crate::model::Model;
use crate::*;
use berth_config::HostLimits;
use berth_config::{Config, Source};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// Every worker would pin this much.
const PIN_WANT: u64 = 300 * MIB;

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
    pub chores: VecDeque<Chore>,
    pub processes: BTreeMap<WorkerId, Process>,
    pub spawned: usize,
    /// What a restart would find on disk.
    pub remembered: Vec<Remembered>,
    pub replies: BTreeMap<Ticket, Result<Reply, Rejection>>,
    /// The callers who have not left.
    pub present: Vec<Ticket>,
    tickets: u64,
    /// The most that may be locked: the cap, or an earlier one until the workers have caught up.
    lock_limit: u64,
}

pub enum Chore {
    Survey(String, ModelSpec, Option<FileStamp>),
    CheckTokenizer(String, FileStamp),
    Probe(Vec<String>),
    Check(Usage),
    /// The worker does the next thing that it was told.
    Run(WorkerId),
}

pub struct Process {
    pub model: String,
    pub placement: Placement,
    pub usage: Usage,
    pub locked: u64,
    is_stuck: bool,
    orders: VecDeque<Order>,
}

enum Order {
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
            chores: VecDeque::new(),
            processes: BTreeMap::new(),
            spawned: 0,
            remembered: Vec::new(),
            replies: BTreeMap::new(),
            present: Vec::new(),
            tickets: 0,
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
            .all(|process| process.orders.is_empty())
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

    pub fn ask(&mut self, ask: Ask) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.present.push(ticket);
        self.tell(Event::Ask(ticket, ask));
        ticket
    }

    /// A request that holds its model until it leaves. Everything that needs no waiting is done.
    pub fn request(&mut self, model: &str) -> Ticket {
        let ticket = self.ask(Ask::Answer {
            model: model.into(),
        });
        self.settle();
        ticket
    }

    /// A request that must be granted, and is over a second later.
    #[track_caller]
    pub fn answer(&mut self, model: &str) {
        let ticket = self.request(model);
        assert!(self.is_granted(ticket), "{:?}", self.replies.get(&ticket));
        self.leave(ticket);
        self.pass(1);
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.present.retain(|&other| other != ticket);
        self.tell(Event::Leave(ticket));
    }

    pub fn reconfigure(&mut self, config: &str) -> Result<Reconfigured, Rejection> {
        let outcome = self.core.reconfigure(parse(config), &[]);
        self.tell(Event::Tick);
        outcome
    }

    pub fn is_granted(&self, ticket: Ticket) -> bool {
        matches!(self.replies.get(&ticket), Some(Ok(Reply::Granted(_))))
    }

    #[track_caller]
    pub fn rejection(&self, ticket: Ticket) -> String {
        self.replies[&ticket].as_ref().unwrap_err().to_string()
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
            if self.chores.is_empty() {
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

    /// Lets time pass while no chore gets done.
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
            Report::Ended(Ending { cause, was_sudden }),
        ));
    }

    /// The process stays, and does nothing more until it is killed again.
    pub fn wedge(&mut self, id: WorkerId) {
        if !std::mem::replace(&mut self.processes.get_mut(&id).unwrap().is_stuck, true) {
            self.tell(Event::Worker(id, Report::Stuck("its worker hung".into())));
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

    /// Does chores until one more worker has been started, which has then yet to load.
    #[track_caller]
    pub fn until_spawn(&mut self) -> WorkerId {
        let before = self.spawned;
        while self.spawned == before {
            self.finish(0);
        }
        *self.processes.keys().last().unwrap()
    }

    pub fn finish(&mut self, chore: usize) {
        let event = match self.chores.remove(chore).unwrap() {
            Chore::Survey(model, spec, unless) => Event::Surveyed {
                model,
                finding: self.survey(&spec, unless),
                spec,
            },
            Chore::CheckTokenizer(model, stamp) => {
                self.tokenizer_checks += 1;
                let outcome = match self.tokenizers_fail {
                    true => Err("its tokenizer is unknown".into()),
                    false => Ok(()),
                };
                Event::TokenizerChecked {
                    model,
                    stamp,
                    outcome,
                }
            }
            Chore::Probe(remotes) => {
                self.probes += 1;
                Event::Probed(self.probe(remotes))
            }
            Chore::Check(usage) => Event::Checked(Ok(usage)),
            Chore::Run(id) => return self.run(id),
        };
        self.tell(event);
    }

    fn note(&mut self, action: Action) {
        match action {
            Action::Reply(ticket, reply) => {
                assert!(self.replies.insert(ticket, reply).is_none(), "two replies")
            }
            Action::Survey {
                model,
                spec,
                unless,
            } => self.chores.push_back(Chore::Survey(model, spec, unless)),
            Action::CheckTokenizer { model, stamp, .. } => {
                self.chores.push_back(Chore::CheckTokenizer(model, stamp))
            }
            Action::Probe { remotes } => self.chores.push_back(Chore::Probe(remotes)),
            Action::Check {
                spec, placement, ..
            } => self
                .chores
                .push_back(Chore::Check(self.usage(&spec.parts.main, &placement))),
            Action::Spawn {
                worker,
                model,
                load,
                ..
            } => self.spawn(worker, model, *load),
            Action::Remember(models) => self.remembered = models,
            Action::Update(id, live) => self.order(id, Order::Update(live.lease)),
            Action::Stop {
                worker, at_once, ..
            } => {
                let holds_it =
                    |ticket| self.replies.get(ticket) == Some(&Ok(Reply::Granted(worker)));
                assert!(
                    at_once || self.core.is_stopping() || !self.present.iter().any(holds_it),
                    "a busy worker is stopped"
                );
                if at_once {
                    self.processes.get_mut(&worker).unwrap().orders.clear();
                }
                self.order(worker, Order::Stop);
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
                orders: VecDeque::new(),
            },
        );
        self.spawned += 1;
        self.order(id, Order::Load);
    }

    fn order(&mut self, id: WorkerId, order: Order) {
        self.processes.get_mut(&id).unwrap().orders.push_back(order);
        self.chores.push_back(Chore::Run(id));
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
                max: PIN_WANT,
                ..process.placement.pin
            },
            note: None,
        };
        let report = match process.orders.pop_front() {
            Some(Order::Load) if !self.loads_fail => {
                let (pins, usage) = (stats(process), process.usage.clone());
                self.tell(Event::Worker(id, Report::Pins(pins)));
                Report::Ready(usage)
            }
            Some(Order::Update(lease)) => {
                process.locked = lease;
                Report::Updated(stats(process))
            }
            Some(Order::Load | Order::Stop) => return self.end(id, "its worker gave up", false),
            None => return,
        };
        self.tell(Event::Worker(id, report));
    }
}
