//! Runs the core: gives it events and the time, and carries out its actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use berth_engine::protocol::Load;
use berth_store::Store;
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout_at;

use crate::children::{Attendant, Worker, jobs};
use crate::config::RequestDefaults;
use crate::core::{Action, Ask, Core, Denial, Event, Launch, Reply, Report, Ticket, WorkerId};
use crate::host::cores;
use crate::loaded_list::LoadedList;
use crate::metrics::Metrics;

/// The way to the core, from any task.
#[derive(Clone)]
pub struct Supervisor {
    inbox: mpsc::UnboundedSender<Message>,
    hang: watch::Receiver<Duration>,
    pub metrics: Arc<Metrics>,
}

enum Message {
    Event(Event),
    Ask(Ticket, Ask, oneshot::Sender<Result<Outcome, Denial>>),
    Look(Box<dyn FnOnce(&Core) + Send>),
}

type Outcome = (Reply, Option<(Worker, Arc<RequestDefaults>)>);

/// What the core has granted. A model stays loaded until this is dropped.
pub struct Granted {
    pub reply: Reply,
    pub worker: Option<(Worker, Arc<RequestDefaults>)>,
    _presence: Presence,
}

/// Tells the core when its caller is gone, whether or not there was a reply.
struct Presence(Ticket, Supervisor);

impl Drop for Presence {
    fn drop(&mut self) {
        self.1.tell(Event::Leave(self.0));
    }
}

impl Supervisor {
    /// The future does the work, and ends once the core has stopped and every worker is reaped.
    pub fn start(core: Core) -> (Self, impl Future<Output = ()>) {
        let (inbox, messages) = mpsc::unbounded_channel();
        let hang = watch::Sender::new(core.config().limits.hang);
        let supervisor = Self {
            inbox,
            hang: hang.subscribe(),
            metrics: Arc::default(),
        };
        let state_dir = &core.config().state_dir;
        let (loaded_list, were_loaded) = LoadedList::open(state_dir);
        supervisor.read_store(&Store::new(state_dir));
        supervisor.tell(Event::Restore(were_loaded));
        let driver = Driver {
            core,
            loaded_list,
            hang,
            supervisor: supervisor.clone(),
            callers: HashMap::new(),
            workers: HashMap::new(),
        };
        (supervisor, driver.run(messages))
    }

    pub fn hang_limit(&self) -> Duration {
        *self.hang.borrow()
    }

    pub fn tell(&self, event: Event) {
        self.send(Message::Event(event));
    }

    /// Dropping the future withdraws the question.
    pub async fn ask(&self, ask: Ask) -> Result<Granted, Denial> {
        static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);
        let ticket = Ticket(NEXT_TICKET.fetch_add(1, Ordering::Relaxed));
        let (caller, outcome) = oneshot::channel();
        self.send(Message::Ask(ticket, ask, caller));
        let presence = Presence(ticket, self.clone());
        let (reply, worker) = outcome.await.map_err(|_| Denial::Stopping)??;
        Ok(Granted {
            reply,
            worker,
            _presence: presence,
        })
    }

    /// Reads the core's state, as it is after everything that it has been told so far.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Core) -> T + Send + 'static,
    ) -> Result<T, Denial> {
        let (caller, seen) = oneshot::channel();
        self.send(Message::Look(Box::new(move |core| {
            drop(caller.send(look(core)))
        })));
        seen.await.map_err(|_| Denial::Stopping)
    }

    /// Tells the core what the store holds now.
    pub fn read_store(&self, store: &Store) {
        let readable = store
            .list()
            .into_iter()
            .filter_map(|model| model.inspect_err(|error| tracing::warn!("{error}")).ok());
        self.tell(Event::Pulled(
            readable.map(|model| (model.name, model.path)).collect(),
        ));
    }

    fn send(&self, message: Message) {
        // Once the core has stopped, dropping the message tells whoever waits for a reply.
        let _ = self.inbox.send(message);
    }
}

struct Driver {
    core: Core,
    loaded_list: LoadedList,
    hang: watch::Sender<Duration>,
    supervisor: Supervisor,
    callers: HashMap<Ticket, oneshot::Sender<Result<Outcome, Denial>>>,
    workers: HashMap<WorkerId, Worker>,
}

impl Driver {
    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        while !self.core.is_finished() {
            let message = match self.core.next_deadline() {
                Some(deadline) => timeout_at(deadline.into(), messages.recv())
                    .await
                    .ok()
                    .flatten(),
                None => messages.recv().await,
            };
            let event = match message.unwrap_or(Message::Event(Event::Tick)) {
                Message::Event(event) => event,
                Message::Ask(ticket, ask, caller) => {
                    self.callers.insert(ticket, caller);
                    Event::Ask(ticket, ask)
                }
                Message::Look(look) => {
                    look(&self.core);
                    continue;
                }
            };
            match &event {
                Event::Leave(ticket) => drop(self.callers.remove(ticket)),
                Event::Worker(worker, Report::Ended(_)) => drop(self.workers.remove(worker)),
                _ => {}
            }
            for action in self.core.handle(event, Instant::now()) {
                self.carry_out(action);
            }
            self.hang.send_replace(self.core.config().limits.hang);
        }
        if let Some(writing) = self.loaded_list.writing() {
            writing.await;
        }
    }

    fn carry_out(&mut self, action: Action) {
        let hang = self.core.config().limits.hang;
        match action {
            Action::Reply(ticket, reply) => {
                let worker = match &reply {
                    Ok(Reply::Granted(worker)) => {
                        let defaults = self.core.request_defaults(*worker);
                        self.workers.get(worker).cloned().zip(defaults)
                    }
                    _ => None,
                };
                let Some(caller) = self.callers.remove(&ticket) else {
                    return;
                };
                // A caller who has just gone has its `Leave` on the way.
                let send = move || drop(caller.send(reply.map(|reply| (reply, worker))));
                // Whoever has heard of a load or an unload can count on it after a crash.
                match self.loaded_list.writing() {
                    Some(writing) => drop(tokio::spawn(writing.map(|()| send()))),
                    None => send(),
                }
            }
            Action::Remember(models) => self.loaded_list.replace(models),
            Action::Survey {
                model,
                subject,
                unless,
            } => self.in_background(async move {
                let finding = jobs::survey(&model, &subject, unless, hang).await;
                Event::Surveyed {
                    model,
                    subject,
                    finding,
                }
            }),
            Action::CheckTokenizer { model, path, stamp } => self.in_background(async move {
                let outcome = jobs::check_tokenizer(&model, path, hang).await;
                Event::TokenizerChecked {
                    model,
                    stamp,
                    outcome,
                }
            }),
            Action::Probe { remotes } => {
                self.in_background(async { Event::Probed(jobs::probe(remotes).await) })
            }
            Action::Check {
                model,
                path,
                placement,
            } => {
                self.in_background(async move {
                    Event::Checked(jobs::check(&model, path, placement, hang).await)
                });
            }
            Action::Spawn(id, launch) => self.spawn(id, *launch),
            Action::Tune(worker, tuning) => self.workers[&worker].tune(tuning),
            Action::Stop {
                worker,
                cause,
                at_once,
            } => self.workers[&worker].stop(cause, at_once),
        }
    }

    fn in_background(&self, work: impl Future<Output = Event> + Send + 'static) {
        let supervisor = self.supervisor.clone();
        tokio::spawn(async move { supervisor.tell(work.await) });
    }

    fn spawn(&mut self, id: WorkerId, launch: Launch) {
        tracing::info!(
            model = launch.model,
            "loading {} from {:?}",
            launch.model,
            launch.path
        );
        let load = Load {
            path: launch.path,
            placement: launch.placement,
            threads: launch.threads.unwrap_or_else(cores),
            kernels: launch.kernels,
            mmap: launch.mmap,
            heat_dir: self.core.config().state_dir.join("heat"),
            tuning: launch.tuning,
        };
        let supervisor = self.supervisor.clone();
        let meters = supervisor.metrics.of(&launch.model);
        meters.worker_starts.inc();
        meters.worker_restarts.inc_by(launch.is_restart.into());
        let attendant = Attendant {
            model: launch.model,
            meters,
            hang: self.hang.subscribe(),
            report: Box::new(move |report| supervisor.tell(Event::Worker(id, report))),
        };
        self.workers.insert(id, Worker::spawn(load, attendant));
    }
}
