//! Runs the core: gives it events and the time, and carries out its actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::Rejection;
use berth_core::{Action, Ask, Core, Event, Reply, Report, Ticket, WorkerId};
use berth_store::Store;
use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout_at;

use crate::children::{WorkerHandle, jobs};
use crate::handle::{Caller, Message, Supervisor};
use crate::loaded_list::LoadedList;
use crate::metrics::RequestMeter;
use crate::pending::PendingRequest;

struct Driver {
    core: Core,
    loaded_list: LoadedList,
    hang: watch::Sender<Duration>,
    supervisor: Supervisor,
    /// Those that wait for a worker.
    requests: HashMap<Ticket, PendingRequest>,
    callers: HashMap<Ticket, Caller<Reply>>,
    workers: HashMap<WorkerId, WorkerHandle>,
}

/// The future does the work, and ends once the core has stopped and every worker is reaped.
pub async fn start(core: Core, store: &Store) -> (Supervisor, impl Future<Output = ()> + use<>) {
    let (inbox, messages) = mpsc::unbounded_channel();
    let hang = watch::Sender::new(core.config().limits.hang);
    let supervisor = Supervisor {
        inbox,
        hang: hang.subscribe(),
        metrics: Arc::default(),
    };
    let (loaded_list, were_loaded) = LoadedList::open(&core.config().state_dir);
    supervisor.read_store(store).await;
    supervisor.tell(Event::Restore(were_loaded));
    let driver = Driver {
        core,
        loaded_list,
        hang,
        supervisor: supervisor.clone(),
        requests: HashMap::new(),
        callers: HashMap::new(),
        workers: HashMap::new(),
    };
    (supervisor, driver.run(messages))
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
            let Some(event) = self.receive(message.unwrap_or(Message::Event(Event::Tick))) else {
                continue;
            };
            for action in self.core.handle(event, Instant::now()) {
                self.carry_out(action);
            }
            self.hang.send_replace(self.core.config().limits.hang);
        }
        if let Some(writing) = self.loaded_list.writing() {
            writing.await;
        }
    }

    /// Gives what the core has to hear of the message.
    fn receive(&mut self, message: Message) -> Option<Event> {
        match message {
            Message::Event(event) => {
                match &event {
                    Event::Leave(ticket) => drop(self.callers.remove(ticket)),
                    Event::Worker(worker, Report::Ended(_)) => drop(self.workers.remove(worker)),
                    _ => {}
                }
                return Some(event);
            }
            Message::Request(name, task, answers) => {
                let (model, metrics) = (self.core.real_name(name), &self.supervisor.metrics);
                if self.core.model_config(&model).is_some() {
                    let meter = RequestMeter::new(metrics.of(&model));
                    return self.enqueue(PendingRequest::new(model, task, meter, answers));
                }
                metrics.unknown_models.inc();
                let _ = answers.send(Err(self.core.unknown(&model).into()));
            }
            Message::Retry(request) => return self.enqueue(request),
            Message::ClientLeft => {
                self.requests.retain(|_, request| request.is_open());
                self.workers.values().for_each(WorkerHandle::cancel_closed);
            }
            Message::Ask(ticket, ask, caller) => {
                self.callers.insert(ticket, caller);
                return Some(Event::Ask(ticket, ask));
            }
            Message::Reconfigure(config, unaffected, caller) => {
                let _ = caller.send(self.core.reconfigure(*config, &unaffected));
                return Some(Event::Tick);
            }
            Message::Look(look) => look(&self.core),
        }
        None
    }

    fn enqueue(&mut self, mut request: PendingRequest) -> Option<Event> {
        let model = request.is_open().then(|| request.model.clone())?;
        let guard = self.supervisor.new_ticket();
        let ticket = guard.0;
        request.ticket = Some(Box::new(guard));
        self.requests.insert(ticket, request);
        Some(Event::Ask(ticket, Ask::Answer { model }))
    }

    fn reply(&mut self, ticket: Ticket, reply: Result<Reply, Rejection>) {
        match (self.requests.remove(&ticket), reply) {
            (Some(request), Ok(Reply::Granted(id))) => {
                let worker = self.workers[&id].clone();
                let defaults = self.core.request_defaults(id).unwrap_or_default();
                self.once_saved(move || worker.start(request, defaults));
            }
            (Some(mut request), Err(rejection)) => {
                self.once_saved(move || request.reject(rejection))
            }
            // A caller who has just gone has its `Leave` on the way.
            (_, reply) => {
                let caller = self.callers.remove(&ticket);
                self.once_saved(|| drop(caller.map(|caller| caller.send(reply))));
            }
        }
    }

    /// Whoever has heard of a load or an unload can count on it after a crash.
    fn once_saved(&self, tell: impl FnOnce() + Send + 'static) {
        match self.loaded_list.writing() {
            Some(writing) => drop(tokio::spawn(writing.map(|()| tell()))),
            None => tell(),
        }
    }

    fn carry_out(&mut self, action: Action) {
        let hang = self.core.config().limits.hang;
        match action {
            Action::Reply(ticket, reply) => self.reply(ticket, reply),
            Action::Remember(models) => self.loaded_list.replace(models),
            Action::Survey {
                model,
                spec,
                unless,
            } => self.in_background(async move {
                let finding = jobs::survey(&model, &spec, unless, hang).await;
                Event::Surveyed {
                    model,
                    spec,
                    finding,
                }
            }),
            Action::CheckTokenizer { model, spec, stamp } => self.in_background(async move {
                let outcome = jobs::check_tokenizer(&model, &spec, hang).await;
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
                spec,
                placement,
            } => self.in_background(async move {
                Event::Checked(jobs::check(&model, &spec, placement, hang).await)
            }),
            Action::Spawn {
                worker,
                model,
                load,
                is_restart,
            } => {
                tracing::info!(model, "loading {model} from {:?}", load.spec.parts.main);
                let meters = self.supervisor.metrics.of(&model);
                meters.worker_starts.inc();
                meters.worker_restarts.inc_by(is_restart.into());
                let handle = WorkerHandle::spawn(worker, &model, load, &self.supervisor);
                self.workers.insert(worker, handle);
            }
            Action::Update(worker, live) => self.workers[&worker].update(live),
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
}
