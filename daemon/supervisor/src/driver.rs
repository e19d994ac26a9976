//! Runs the core: gives it events and the time, and carries out its actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::Rejection;
use berth_core::{Action, CallerId, Core, CoreReply, CoreRequest, Event, WorkerId, WorkerReport};
use berth_store::Store;
use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout_at;

use crate::children::{Outgoing, WorkerHandle, jobs};
use crate::handle::{Message, ReplySender, Supervisor};
use crate::loaded_list::LoadedList;
use crate::metrics::RequestMeter;
use crate::pending::PendingRequest;

struct Driver {
    core: Core,
    loaded_list: LoadedList,
    hang: watch::Sender<Duration>,
    supervisor: Supervisor,
    /// Those that wait for a worker.
    requests: HashMap<CallerId, PendingRequest>,
    callers: HashMap<CallerId, ReplySender<CoreReply>>,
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
                    Event::Leave(caller) => drop(self.callers.remove(caller)),
                    Event::Worker(worker, WorkerReport::Ended(_)) => {
                        drop(self.workers.remove(worker))
                    }
                    _ => {}
                }
                return Some(event);
            }
            Message::Task(name, task, answers) => {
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
                for worker in self.workers.values() {
                    worker.send(Outgoing::CancelClosed);
                }
            }
            Message::Request(caller, request, sender) => {
                self.callers.insert(caller, sender);
                return Some(Event::Request(caller, request));
            }
            Message::Reconfigure(config, unaffected, sender) => {
                let _ = sender.send(self.core.reconfigure(*config, &unaffected));
                return Some(Event::Tick);
            }
            Message::Look(look) => look(&self.core),
        }
        None
    }

    fn enqueue(&mut self, mut request: PendingRequest) -> Option<Event> {
        let model = request.is_open().then(|| request.model.clone())?;
        let guard = self.supervisor.new_caller();
        let caller = guard.0;
        request.guard = Some(Box::new(guard));
        self.requests.insert(caller, request);
        Some(Event::Request(caller, CoreRequest::Answer(model)))
    }

    fn reply(&mut self, caller: CallerId, reply: Result<CoreReply, Rejection>) {
        match (self.requests.remove(&caller), reply) {
            (Some(request), Ok(CoreReply::Granted(id))) => {
                let worker = self.workers[&id].clone();
                let defaults = self.core.request_defaults(id).unwrap_or_default();
                self.once_saved(move || worker.send(Outgoing::Start(request, defaults)));
            }
            (Some(mut request), Err(rejection)) => {
                self.once_saved(move || request.reject(rejection))
            }
            // A caller who has just gone has its `Leave` on the way.
            (_, reply) => {
                let sender = self.callers.remove(&caller);
                self.once_saved(|| drop(sender.map(|sender| sender.send(reply))));
            }
        }
    }

    /// Whoever has heard of a load or an unload can count on it after a crash.
    fn once_saved(&self, reply: impl FnOnce() + Send + 'static) {
        match self.loaded_list.writing() {
            Some(writing) => drop(tokio::spawn(writing.map(|()| reply()))),
            None => reply(),
        }
    }

    fn carry_out(&mut self, action: Action) {
        let hang = self.core.config().limits.hang;
        match action {
            Action::Reply(caller, reply) => self.reply(caller, reply),
            Action::Save(models) => self.loaded_list.replace(models),
            Action::Survey(model, unless) => self.in_background(async move {
                let outcome = jobs::survey(&model, unless, hang).await;
                Event::Surveyed(model, outcome)
            }),
            Action::CheckTokenizer(model, stamp) => self.in_background(async move {
                let outcome = jobs::check_tokenizer(&model, hang).await;
                Event::TokenizerChecked(model, stamp, outcome)
            }),
            Action::Probe(remote) => {
                self.in_background(async { Event::Probed(jobs::probe(remote).await) })
            }
            Action::DryRun(worker, model, placement) => self.in_background(async move {
                Event::DryRunEnded(worker, jobs::dry_run(&model, placement, hang).await)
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
            Action::Update(worker, live) => self.workers[&worker].send(Outgoing::Update(live)),
            Action::Stop(worker, stop) => self.workers[&worker].send(Outgoing::Stop(stop)),
        }
    }

    fn in_background(&self, work: impl Future<Output = Event> + Send + 'static) {
        let supervisor = self.supervisor.clone();
        tokio::spawn(async move { supervisor.tell(work.await) });
    }
}
