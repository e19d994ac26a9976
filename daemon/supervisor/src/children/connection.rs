//! The connection to one worker: carries requests in, hands each answer to its request, and ends
//! the worker if it hangs.

use std::collections::BTreeMap;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_core::{WorkerExit, WorkerId, WorkerReport, WorkerStop};
use berth_protocol::{
    Answer, Command, Counts, Job, LiveSettings, Load, RequestDefaults, RequestError, WorkerEvent,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::process::{Child, EXIT_WAIT, STUCK_AFTER};
use super::watchdog::Watchdog;
use crate::handle::Supervisor;
use crate::metrics::ModelMeters;
use crate::pending::PendingRequest;

#[derive(Clone)]
pub struct WorkerHandle {
    inbox: mpsc::UnboundedSender<Outgoing>,
    supervisor: Supervisor,
}

pub enum Outgoing {
    Start(PendingRequest, Arc<RequestDefaults>),
    /// Cancels the requests whose clients have left.
    CancelClosed,
    Update(LiveSettings),
    Stop(WorkerStop),
}

impl WorkerHandle {
    /// The core hears of everything but answers, and last of all [`WorkerReport::Ended`].
    pub fn spawn(id: WorkerId, model: &str, load: Box<Load>, supervisor: &Supervisor) -> Self {
        let (inbox, outgoing) = mpsc::unbounded_channel();
        let connection = WorkerConnection {
            id,
            supervisor: supervisor.clone(),
            meters: supervisor.metrics.of(model),
            outgoing,
            requests: BTreeMap::new(),
            next_request: 0,
            watchdog: Watchdog::new(),
            counts: Counts::default(),
            has_answered: false,
            exit: None,
            was_stopped: false,
            kill_at: None,
        };
        match Child::spawn(&Job::Serve(load), Some(model)) {
            Ok(child) => drop(tokio::spawn(connection.run(child))),
            Err(error) => connection.report(WorkerReport::Ended(WorkerExit {
                cause: format!("cannot start a worker: {error}"),
                was_sudden: false,
            })),
        }
        let supervisor = supervisor.clone();
        Self { inbox, supervisor }
    }

    pub fn send(&self, message: Outgoing) {
        if let Err(mpsc::error::SendError(Outgoing::Start(request, _))) = self.inbox.send(message) {
            self.supervisor.retry(request, "its worker has ended");
        }
    }
}

struct WorkerConnection {
    id: WorkerId,
    supervisor: Supervisor,
    meters: Arc<ModelMeters>,
    outgoing: mpsc::UnboundedReceiver<Outgoing>,
    requests: BTreeMap<u64, PendingRequest>,
    next_request: u64,
    watchdog: Watchdog,
    counts: Counts,
    has_answered: bool,
    /// Why the worker ends, where that is known before it does.
    exit: Option<WorkerExit>,
    was_stopped: bool,
    kill_at: Option<Instant>,
}

impl WorkerConnection {
    async fn run(mut self, mut child: Child) {
        if let Some(pid) = child.pid() {
            self.report(WorkerReport::Started(pid));
        }
        loop {
            let kill_at = self.kill_at;
            tokio::select! {
                Some(message) = self.outgoing.recv() => self.send(message, &child),
                event = child.receive() => match event {
                    Some(event) => self.receive(event, &child),
                    None => break,
                },
                limit = self.watchdog.expired(|| self.supervisor.hang_limit()), if kill_at.is_none() => {
                    let cause = format!(
                        "its worker made no progress for {}, and was killed. A device or a disk has \
                         hung, or `limits.hang` is too short",
                        humantime::format_duration(limit)
                    );
                    self.expect_end(cause, true, Duration::ZERO);
                }
                () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                    child.kill();
                    break;
                }
            }
        }

        let mut reaping = pin!(child.reap());
        let reaped = timeout(STUCK_AFTER, &mut reaping).await.ok();
        let exit = self.exit.take().unwrap_or_else(|| WorkerExit {
            cause: format!("its worker {}", reaped.as_deref().unwrap_or("fell silent")),
            was_sudden: true,
        });
        if !self.was_stopped {
            self.meters.worker_failures.inc();
        }
        let cause = exit.cause.clone();
        // The core hears first, so that a request that tries again is not sent to this worker.
        if reaped.is_some() {
            self.report(WorkerReport::Ended(exit));
            self.hand_back(&cause).await;
        } else {
            self.report(WorkerReport::Stuck(cause.clone()));
            self.hand_back(&cause).await;
            reaping.await;
            self.report(WorkerReport::Ended(exit));
        }
    }

    /// Fails the requests that the worker had begun, and returns the others.
    async fn hand_back(&mut self, cause: &str) {
        for mut request in mem::take(&mut self.requests).into_values() {
            if !request.has_begun {
                self.supervisor.retry(request, cause);
            } else {
                request.fail(cause);
            }
        }
        self.outgoing.close();
        while let Some(message) = self.outgoing.recv().await {
            if let Outgoing::Start(request, _) = message {
                self.supervisor.retry(request, cause);
            }
        }
    }

    fn report(&self, report: WorkerReport) {
        (self.supervisor).tell(berth_core::Event::Worker(self.id, report));
    }

    fn expect_end(&mut self, cause: String, was_sudden: bool, within: Duration) {
        self.exit.get_or_insert(WorkerExit { cause, was_sudden });
        self.kill_at = Some(Instant::now() + within);
    }

    fn send(&mut self, message: Outgoing, child: &Child) {
        let send = |command: Command| {
            let sent = child.send(&command);
            sent.expect("a command holds nothing that JSON cannot");
        };
        match message {
            Outgoing::Start(request, _) if !request.is_open() => {}
            Outgoing::Start(request, defaults) => {
                self.next_request += 1;
                let (id, tenant, defaults) = (
                    self.next_request,
                    request.task.tenant,
                    RequestDefaults::clone(&defaults),
                );
                send(Command::Start {
                    id,
                    tenant,
                    defaults,
                });
                child.send_line(request.task.line.clone());
                self.requests.insert(id, request);
            }
            Outgoing::CancelClosed => {
                let closed = self.requests.extract_if(.., |_, it| !it.is_open());
                closed.for_each(|(id, _)| send(Command::Cancel { id }));
            }
            Outgoing::Update(live) => send(Command::Update(live)),
            Outgoing::Stop(WorkerStop { cause, at_once }) => {
                self.was_stopped = self.exit.is_none();
                let within = if at_once { Duration::ZERO } else { EXIT_WAIT };
                self.expect_end(cause, false, within);
                send(Command::Stop);
            }
        }
    }

    fn receive(&mut self, event: WorkerEvent, child: &Child) {
        match event {
            WorkerEvent::Heartbeat => self.watchdog.reset(),
            WorkerEvent::Counts(counts) => {
                self.meters
                    .count(mem::replace(&mut self.counts, counts), counts);
                self.report(WorkerReport::Sent(event));
            }
            WorkerEvent::Failed(cause) => {
                self.exit = None;
                self.expect_end(cause, false, EXIT_WAIT);
            }
            WorkerEvent::Began { id } => {
                if let Some(request) = self.requests.get_mut(&id) {
                    request.has_begun = true;
                    request.meter.begin();
                }
            }
            WorkerEvent::Answer { id, answer } => {
                let is_last = !matches!(answer, Ok(Answer::Accepted { .. } | Answer::Delta { .. }));
                self.answer(id, answer);
                let ended = self
                    .requests
                    .extract_if(id..=id, |_, it| is_last || !it.is_open())
                    .count();
                if ended > 0 && !is_last {
                    let _ = child.send(&Command::Cancel { id });
                }
            }
            event => self.report(WorkerReport::Sent(event)),
        }
    }

    fn answer(&mut self, id: u64, answer: Result<Answer, RequestError>) {
        // The worker has yet to read the `Cancel` of a request that is not here.
        let Some(request) = self.requests.get(&id) else {
            return;
        };
        let has_run = matches!(answer, Ok(Answer::Done { .. })) && request.has_begun;
        if has_run && !mem::replace(&mut self.has_answered, true) {
            self.report(WorkerReport::Answered);
        }
        self.requests.entry(id).and_modify(|it| it.answer(answer));
    }
}
