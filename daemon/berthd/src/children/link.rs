//! Attends one worker: carries requests in, routes each answer to its caller, and ends the worker
//! if it hangs.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_engine::protocol::{Answer, Command, Event, Job, Load, Stats};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::process::{Child, EXIT_WAIT, STUCK_AFTER};
use super::silence::Silence;
use super::worker::{Order, Route};
use crate::core::{Ending, Report};
use crate::metrics::ModelMeters;

pub struct Attendant {
    pub model: String,
    pub meters: Arc<ModelMeters>,
    /// `limits.hang`, as it changes.
    pub hang: watch::Receiver<Duration>,
    /// Hears of everything but answers, and last of all [`Report::Ended`].
    pub report: Box<dyn Fn(Report) + Send + Sync>,
}

struct Link {
    attendant: Attendant,
    orders: mpsc::UnboundedReceiver<Order>,
    routes: BTreeMap<u64, Route>,
    /// The worker reads its requests in the order in which they were sent.
    unread: Vec<u64>,
    silence: Silence,
    stats: Stats,
    has_answered: bool,
    /// Why the worker ends, where that is known before it does.
    ending: Option<Ending>,
    was_dismissed: bool,
    kill_at: Option<Instant>,
}

impl Attendant {
    pub(super) fn start(self, load: Load, orders: mpsc::UnboundedReceiver<Order>) {
        let child = Child::spawn(&Job::Serve(Box::new(load)), Some(&self.model));
        let link = Link {
            attendant: self,
            orders,
            routes: BTreeMap::new(),
            unread: Vec::new(),
            silence: Silence::new(),
            stats: Stats::default(),
            has_answered: false,
            ending: None,
            was_dismissed: false,
            kill_at: None,
        };
        match child {
            Ok(child) => drop(tokio::spawn(link.attend(child))),
            Err(error) => link.report(Report::Ended(Ending {
                cause: format!("cannot start a worker: {error}"),
                was_sudden: false,
            })),
        }
    }
}

impl Link {
    async fn attend(mut self, mut child: Child) {
        if let Some(pid) = child.pid() {
            self.report(Report::Started { pid });
        }
        loop {
            let kill_at = self.kill_at;
            tokio::select! {
                Some(order) = self.orders.recv() => self.obey(order, &child),
                event = child.receive() => match event {
                    Some(event) => self.hear(event),
                    None => break,
                },
                limit = self.silence.outlasts(|| *self.attendant.hang.borrow()), if kill_at.is_none() => {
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
        let ending = self.ending.take().unwrap_or_else(|| Ending {
            cause: format!("its worker {}", reaped.as_deref().unwrap_or("fell silent")),
            was_sudden: true,
        });
        if !self.was_dismissed {
            self.attendant.meters.worker_failures.inc();
        }
        let cause = ending.cause.clone();
        // The core hears first, so that a request that tries again is not sent to this worker.
        if reaped.is_some() {
            self.report(Report::Ended(ending));
            self.hand_back(&cause).await;
        } else {
            self.report(Report::Stuck(cause.clone()));
            self.hand_back(&cause).await;
            reaping.await;
            self.report(Report::Ended(ending));
        }
    }

    /// Fails the requests that the worker had begun, and returns the others.
    async fn hand_back(&mut self, cause: &str) {
        let failure = format!("{} stopped answering: {cause}", self.attendant.model);
        // What a worker was reading when it ended may be what ended it. That gets one more try.
        let was_read = self.unread.first().copied();
        while let Some((id, mut route)) = self.routes.pop_first() {
            let errand = &mut route.errand;
            let is_guilty = Some(id) == was_read && std::mem::replace(&mut errand.is_suspect, true);
            if errand.task.is_some() && !is_guilty {
                route.give_back(cause);
            } else {
                route.finish(Answer::Failed(failure.clone()));
            }
        }
        self.orders.close();
        while let Some(order) = self.orders.recv().await {
            if let Order::Start { route, .. } = order {
                route.give_back(cause);
            }
        }
    }

    fn report(&self, report: Report) {
        (self.attendant.report)(report);
    }

    fn expect_end(&mut self, cause: String, was_sudden: bool, within: Duration) {
        self.ending.get_or_insert(Ending { cause, was_sudden });
        self.kill_at = Some(Instant::now() + within);
    }

    fn obey(&mut self, order: Order, child: &Child) {
        let send = |command: &Command| {
            let sent = child.send(command);
            sent.expect("a command holds nothing that JSON cannot");
        };
        match order {
            Order::Start { id, task, route } => {
                send(&Command::Start { id, task });
                self.routes.insert(id, route);
                self.unread.push(id);
            }
            Order::Cancel { id } if self.routes.remove(&id).is_some() => {
                send(&Command::Cancel { id })
            }
            Order::Cancel { .. } => {}
            Order::Tune(tuning) => send(&Command::Tune(tuning)),
            Order::Stop { cause, at_once } => {
                self.was_dismissed = self.ending.is_none();
                self.expect_end(
                    cause,
                    false,
                    if at_once { Duration::ZERO } else { EXIT_WAIT },
                );
                send(&Command::Stop);
            }
        }
    }

    fn hear(&mut self, event: Event) {
        match event {
            Event::Pulse => self.silence.end(),
            Event::Loading(share) => self.report(Report::Loading(share)),
            Event::Ready { usage, stats } => self.report(Report::Ready { usage, stats }),
            Event::Stats(stats) => {
                self.count(&stats);
                self.report(Report::Stats(stats));
            }
            Event::Tuned { stats, .. } => {
                self.count(&stats);
                self.report(Report::Tuned(stats));
            }
            Event::Failed(cause) => {
                self.ending = None;
                self.expect_end(cause, false, EXIT_WAIT);
            }
            Event::Began { id } => {
                if let Some(Route { errand, .. }) = self.routes.get_mut(&id) {
                    errand.task = None;
                    errand.meter.begin();
                }
            }
            Event::Answer { id, answer } => self.route(id, answer),
        }
    }

    fn count(&mut self, stats: &Stats) {
        self.attendant.meters.count(&self.stats, stats);
        self.stats = stats.clone();
    }

    fn route(&mut self, id: u64, answer: Answer) {
        if matches!(answer, Answer::Accepted { .. } | Answer::Refused(_)) {
            self.unread.retain(|&other| other != id);
        }
        // A client that has just left has its `Cancel` on the way.
        let Some(route) = self.routes.get_mut(&id) else {
            return;
        };
        let is_over = !matches!(answer, Answer::Accepted { .. } | Answer::Piece { .. });
        let has_run = matches!(answer, Answer::Done { .. }) && route.errand.task.is_none();
        if has_run && !std::mem::replace(&mut self.has_answered, true) {
            (self.attendant.report)(Report::Answered);
        }
        if !is_over {
            route.deliver(answer);
        } else if let Some(route) = self.routes.remove(&id) {
            route.finish(answer);
        }
    }
}
