//! The link to one model's worker: it carries requests in and routes each answer to its caller.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use berth_engine::protocol::{Answer, Command, Event, Job, Load, Task, Tuning};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::process::{Child, EXIT_WAIT};
use crate::core::Report;

/// Keeps a model loaded until it is dropped.
pub type Hold = Box<dyn Send + Sync>;

#[derive(Clone)]
pub struct Worker {
    orders: mpsc::UnboundedSender<Order>,
}

enum Order {
    Start {
        id: u64,
        task: Box<Task>,
        route: Route,
    },
    Cancel {
        id: u64,
    },
    Tune(Tuning),
    Stop {
        cause: String,
        at_once: bool,
    },
}

/// The hold ends when the worker has written the last token, not when the client has read it. So
/// a client that stops reading holds nothing but its own answer, which the context bounds.
struct Route {
    answers: mpsc::UnboundedSender<Answer>,
    _hold: Hold,
}

impl Worker {
    /// `report` hears of everything but answers, and last of all [`Report::Ended`].
    pub fn spawn(model: &str, load: Load, report: impl Fn(Report) + Send + 'static) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        match Child::spawn(&Job::Serve(Box::new(load)), model) {
            Ok(child) => drop(tokio::spawn(attend(child, model.to_owned(), inbox, report))),
            Err(error) => report(Report::Ended(format!("cannot start a worker: {error}"))),
        }
        Self { orders }
    }

    pub fn start(&self, task: Task, hold: Hold) -> Answers {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (answers, inbox) = mpsc::unbounded_channel();
        let route = Route {
            answers,
            _hold: hold,
        };
        self.order(Order::Start {
            id,
            task: Box::new(task),
            route,
        });
        Answers {
            id,
            inbox,
            worker: self.clone(),
        }
    }

    pub fn tune(&self, tuning: Tuning) {
        self.order(Order::Tune(tuning));
    }

    /// Requests that are still running fail with `cause`. A worker that is stopped `at_once` does
    /// not save its heat.
    pub fn stop(&self, cause: String, at_once: bool) {
        self.order(Order::Stop { cause, at_once });
    }

    fn order(&self, order: Order) {
        // For a worker that has ended, dropping the order tells whoever waits for it.
        let _ = self.orders.send(order);
    }
}

/// One request's answers. Dropping it cancels the request.
pub struct Answers {
    id: u64,
    inbox: mpsc::UnboundedReceiver<Answer>,
    worker: Worker,
}

impl Answers {
    pub async fn next(&mut self) -> Answer {
        let lost = || Answer::Failed("the model's worker has ended. `ctl status` says why".into());
        self.inbox.recv().await.unwrap_or_else(lost)
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        self.worker.order(Order::Cancel { id: self.id });
    }
}

async fn attend(
    child: Child,
    model: String,
    mut orders: mpsc::UnboundedReceiver<Order>,
    report: impl Fn(Report),
) {
    let mut link = Link {
        child,
        routes: HashMap::new(),
        cause: None,
        kill_at: None,
    };
    if let Some(pid) = link.child.pid() {
        report(Report::Started { pid });
    }
    loop {
        tokio::select! {
            Some(order) = orders.recv() => link.obey(order),
            event = link.child.receive() => match event {
                Some(event) => link.hear(event).into_iter().for_each(&report),
                None => break,
            },
            () = sleep_until(link.kill_at.unwrap_or_else(Instant::now)), if link.kill_at.is_some() => {
                link.child.kill();
                break;
            }
        }
    }
    let ending = link.child.reap().await;
    let cause = link.cause.unwrap_or_else(|| format!("its worker {ending}"));
    // The core hears first, so that a client that tries again is not sent to this worker.
    report(Report::Ended(cause.clone()));
    for route in link.routes.into_values() {
        let _ = route.answers.send(Answer::Failed(format!(
            "{model} stopped answering: {cause}"
        )));
    }
}

struct Link {
    child: Child,
    routes: HashMap<u64, Route>,
    /// Why the worker ends, where that is known before it does.
    cause: Option<String>,
    kill_at: Option<Instant>,
}

impl Link {
    fn obey(&mut self, order: Order) {
        let command = match order {
            Order::Start { id, task, route } => {
                self.routes.insert(id, route);
                Command::Start { id, task }
            }
            Order::Cancel { id } if self.routes.remove(&id).is_some() => Command::Cancel { id },
            Order::Cancel { .. } => return,
            Order::Tune(tuning) => Command::Tune(tuning),
            Order::Stop { cause, at_once } => {
                self.cause.get_or_insert(cause);
                self.kill_at = Some(if at_once {
                    Instant::now()
                } else {
                    Instant::now() + EXIT_WAIT
                });
                Command::Stop
            }
        };
        self.child
            .send(&command)
            .expect("a command holds nothing that JSON cannot");
    }

    fn hear(&mut self, event: Event) -> Option<Report> {
        match event {
            Event::Loading(share) => return Some(Report::Loading(share)),
            Event::Ready { usage, stats } => return Some(Report::Ready { usage, stats }),
            Event::Stats(stats) => return Some(Report::Stats(stats)),
            Event::Tuned { stats, .. } => return Some(Report::Tuned(stats)),
            Event::Failed(cause) => {
                self.cause = Some(cause);
                self.kill_at = Some(Instant::now() + EXIT_WAIT);
            }
            Event::Answer { id, answer } => {
                // A client that has just left has its `Cancel` on the way.
                let answers = match answer {
                    Answer::Accepted { .. } | Answer::Piece { .. } => {
                        self.routes.get(&id)?.answers.clone()
                    }
                    _ => self.routes.remove(&id)?.answers,
                };
                let _ = answers.send(answer);
            }
        }
        None
    }
}
