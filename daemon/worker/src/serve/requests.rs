//! Gives each request a sandbox, and a thread that passes on what the sandbox reports.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use berth_api::size_text;
use berth_protocol::{
    Answer, Delta, RequestDefaults, RequestError, Tenant, TokenUsage, WorkerEvent,
};
use berth_scheduler::RequestId;

use super::allowance::{self, Allowance, Allowances};
use super::fork_server::ForkServer;
use super::task::{Generation, Kind, Task};
use crate::channel::Outbox;
use crate::wire::{self, Limits, ModelFacts, Next, Report, STACK, Setup, Stage, Work};

/// The runner writes to a sandbox, and waits no longer than this for one that has stopped reading.
const WRITE_WAIT: Duration = Duration::from_millis(200);

/// For the runner.
pub enum Event {
    Start(u64, Box<Task>),
    Next(RequestId, Next),
    Ended(RequestId),
    Cancel(u64),
    Stop,
}

pub struct Requests {
    pub server: ForkServer,
    pub model: ModelFacts,
    pub runner: Sender<Event>,
    pub outbox: Outbox,
    pub open: Mutex<Open>,
    /// An allowance has been given back, or a request cancelled.
    pub changed: Condvar,
}

#[derive(Default)]
pub struct Open {
    /// Closing one ends its sandbox.
    sockets: HashMap<u64, Arc<UnixStream>>,
    allowances: Allowances,
}

struct Request {
    all: Arc<Requests>,
    id: u64,
    tenant: Tenant,
    socket: Arc<UnixStream>,
    limits: Limits,
    allowance: Allowance,
    stage: Stage,
}

impl Requests {
    /// `task` is its JSON.
    pub fn start(
        self: &Arc<Self>,
        id: u64,
        tenant: Tenant,
        defaults: RequestDefaults,
        task: Vec<u8>,
    ) {
        let started = UnixStream::pair().and_then(|(socket, theirs)| {
            let (all, socket, limits) = (
                self.clone(),
                Arc::new(socket),
                allowance::limits(task.len()),
            );
            self.open().sockets.insert(id, socket.clone());
            let mut request = Request {
                all,
                id,
                tenant,
                socket,
                limits,
                allowance: Allowance::default(),
                stage: Stage::Reading,
            };
            thread::Builder::new()
                .name("request".into())
                .spawn(move || {
                    if let Err(error) = request.run(theirs, defaults, task) {
                        request.all.fail(id, error);
                    }
                })
        });
        if let Err(error) = started {
            self.fail(
                id,
                RequestError::Failed(format!("cannot start a thread for the request: {error}")),
            );
        }
    }

    pub fn cancel(&self, id: u64) {
        let mut open = self.open();
        if let Some(socket) = open.sockets.remove(&id) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.tell(Event::Cancel(id));
        self.changed.notify_all();
    }

    /// Says nothing of a request that was cancelled.
    fn fail(&self, id: u64, error: RequestError) {
        if self.open().sockets.contains_key(&id) {
            self.cancel(id);
            self.outbox.report(WorkerEvent::Answer {
                id,
                answer: Err(error),
            });
        }
    }

    pub fn tell(&self, event: Event) {
        // The runner goes only with the worker.
        let _ = self.runner.send(event);
    }

    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().expect("a panic aborts")
    }
}

impl Request {
    fn run(
        &mut self,
        theirs: UnixStream,
        defaults: RequestDefaults,
        task: Vec<u8>,
    ) -> Result<(), RequestError> {
        if !self.wait_for_allowance() {
            return Ok(());
        }
        let all = self.all.clone();
        if let Err(error) = all.server.fork(theirs) {
            all.outbox.report(WorkerEvent::Failed(error.to_string()));
        }
        // If that fails, the sandbox's report or its silence says why.
        let _ = wire::send(
            &self.socket,
            &Setup {
                model: all.model.clone(),
                defaults,
                limits: self.limits,
            },
            &task,
        );
        drop(task);
        let Report::Prepared {
            work,
            needs,
            memory,
        } = self.receive()?
        else {
            unreachable!("a sandbox prepares first");
        };
        self.shrink(memory);
        let (mut usage, mut open_choices, cached) =
            (TokenUsage::default(), 0, Arc::new(AtomicU32::new(0)));
        let (prompt, kind) = match work {
            Work::Count(tokens) => (tokens, None),
            Work::Embed { inputs, width } => (
                inputs.iter().map(Vec::len).sum(),
                Some(Kind::Embed { inputs, width }),
            ),
            Work::Generate(answers) => {
                let Report::First(first) = self.receive()? else {
                    unreachable!("a sandbox says how an answer may begin");
                };
                self.socket
                    .set_write_timeout(Some(WRITE_WAIT))
                    .expect("the time is not zero");
                open_choices = answers.choices;
                (
                    answers.prompt.len(),
                    Some(Kind::Generate(Generation {
                        answers: Box::new(answers),
                        first,
                        sandbox: self.socket.clone(),
                    })),
                )
            }
        };
        usage.prompt = prompt as u32;
        self.say(Answer::Accepted {
            prompt_tokens: usage.prompt,
        });
        match kind {
            None => self.say(Answer::Done { usage }),
            Some(kind) => {
                // Under the lock, so that no cancel comes between the look and the start.
                let open = all.open();
                if open.sockets.contains_key(&self.id) {
                    all.tell(Event::Start(
                        self.id,
                        Box::new(Task::new(self.tenant, usage, cached.clone(), kind)),
                    ));
                }
            }
        }
        if open_choices > 0 {
            let last = self.relay(open_choices, &mut usage)?;
            usage.cached = cached.load(Ordering::Relaxed);
            // Under the lock, so that the client's next request finds this one's prefix cached.
            let _open = all.open();
            self.say(Answer::Done { usage });
            all.tell(last);
        }
        all.server.keep(needs);
        Ok(())
    }

    /// Until the last choice has ended. Gives that event, which the runner has yet to be told.
    fn relay(
        &mut self,
        mut open_choices: u32,
        usage: &mut TokenUsage,
    ) -> Result<Event, RequestError> {
        loop {
            let task = self.id;
            let (choice, deltas, event): (_, Vec<Delta>, _) = match self.receive()? {
                Report::Next {
                    choice,
                    deltas,
                    next,
                } => (
                    choice,
                    deltas,
                    Event::Next(RequestId { task, choice }, next),
                ),
                Report::Ended {
                    choice,
                    deltas,
                    tokens,
                    reasoning,
                } => {
                    (usage.completion, usage.reasoning) =
                        (usage.completion + tokens, usage.reasoning + reasoning);
                    open_choices -= 1;
                    (choice, deltas, Event::Ended(RequestId { task, choice }))
                }
                _ => unreachable!("a sandbox prepares only once"),
            };
            let last = match open_choices {
                0 => Some(event),
                _ => {
                    self.all.tell(event);
                    None
                }
            };
            deltas
                .into_iter()
                .for_each(|delta| self.say(Answer::Delta { choice, delta }));
            if let Some(last) = last {
                return Ok(last);
            }
        }
    }

    /// False if the request is cancelled first.
    fn wait_for_allowance(&mut self) -> bool {
        let mut open = self.all.open();
        while open.sockets.contains_key(&self.id) {
            if let Some(allowance) = open.allowances.take(self.id, self.limits) {
                self.allowance = allowance;
                self.all.changed.notify_all();
                return true;
            }
            open = self.all.changed.wait(open).expect("a panic aborts");
        }
        open.allowances.leave_queue(self.id);
        false
    }

    fn shrink(&mut self, memory: u64) {
        self.all
            .open()
            .allowances
            .shrink(&mut self.allowance, memory);
        self.all.changed.notify_all();
    }

    fn receive(&mut self) -> Result<Report, RequestError> {
        loop {
            match Report::receive(&self.socket).map_err(|_| self.death())? {
                Report::Stage(stage) => self.stage = stage,
                Report::Failed(error) => return Err(error),
                report => return Ok(report),
            }
        }
    }

    fn death(&self) -> RequestError {
        let (work, way_out) = match self.stage {
            Stage::Reading => ("reading this request", "Send less at a time"),
            Stage::Template => (
                "the model's chat template",
                "Shorten the conversation, or set another `chat_template` for this model",
            ),
            Stage::Tokenizer => (
                "tokenising this text",
                "Shorten it, above all any long run of one character",
            ),
            Stage::Grammar => (
                "the grammar for these tools or this schema",
                "Send fewer or simpler ones",
            ),
            Stage::Answer => (
                "holding this answer to its format",
                "Simplify the tools or the schema",
            ),
        };
        let (memory, stack, time) = (
            size_text(self.limits.memory),
            size_text(STACK as u64),
            self.limits.time.as_secs(),
        );
        RequestError::Invalid(format!(
            "{work} takes more than a request of this size may have: {memory} of memory, {stack} of stack and {time} s \
             of processor time. {way_out}"
        ))
    }

    fn say(&self, answer: Answer) {
        self.all.outbox.report(WorkerEvent::Answer {
            id: self.id,
            answer: Ok(answer),
        });
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.all.open().sockets.remove(&self.id);
        self.shrink(0);
    }
}
