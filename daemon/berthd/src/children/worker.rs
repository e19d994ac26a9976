//! The way to one model's worker, from any task.

use std::sync::atomic::{AtomicU64, Ordering};

use berth_engine::protocol::{Answer, Load, Task, Tuning};
use tokio::sync::mpsc;

use super::Attendant;
use crate::config::RequestDefaults;
use crate::metrics::RequestMeter;

/// Keeps a model loaded until it is dropped.
pub type Hold = Box<dyn Send + Sync>;

#[derive(Clone)]
pub struct Worker {
    orders: mpsc::UnboundedSender<Order>,
}

pub(super) enum Order {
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

/// A request, as it goes from one worker to the next.
pub struct Errand {
    /// As the client sent it. Kept until a worker begins on it.
    pub task: Option<Box<Task>>,
    pub meter: RequestMeter,
    /// A worker has ended while it was reading this request.
    pub is_suspect: bool,
}

pub enum Delivery {
    Answer(Answer),
    /// The worker has ended, for this cause, before it began on the request.
    Returned(Errand, String),
}

/// The hold ends when the worker has written the last token, not when the client has read it. So
/// a client that stops reading holds nothing but its own answer, which the context bounds.
pub(super) struct Route {
    pub errand: Errand,
    deliveries: mpsc::UnboundedSender<Delivery>,
    hold: Option<Hold>,
}

impl Route {
    pub fn deliver(&mut self, answer: Answer) {
        self.errand.meter.hear(&answer);
        let _ = self.deliveries.send(Delivery::Answer(answer));
    }

    /// The hold ends first, so that a client's next request never counts against this one.
    pub fn finish(mut self, answer: Answer) {
        self.hold = None;
        self.deliver(answer);
    }

    pub fn give_back(mut self, cause: &str) {
        self.hold = None;
        let returned = Delivery::Returned(self.errand, cause.into());
        let _ = self.deliveries.send(returned);
    }
}

impl Worker {
    pub fn spawn(load: Load, attendant: Attendant) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        attendant.start(load, inbox);
        Self { orders }
    }

    pub fn start(&self, errand: Errand, defaults: &RequestDefaults, hold: Hold) -> Attempt {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (deliveries, inbox) = mpsc::unbounded_channel();
        let mut task = errand.task.clone().expect("no worker has begun on it");
        defaults.fill_in(&mut task);
        let route = Route {
            errand,
            deliveries,
            hold: Some(hold),
        };
        self.order(Order::Start { id, task, route });
        Attempt {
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
        if let Err(mpsc::error::SendError(Order::Start { route, .. })) = self.orders.send(order) {
            route.give_back("its worker has ended");
        }
    }
}

/// One request's time with one worker. Dropping it cancels the request.
pub struct Attempt {
    id: u64,
    inbox: mpsc::UnboundedReceiver<Delivery>,
    worker: Worker,
}

impl Attempt {
    pub async fn next(&mut self) -> Delivery {
        let lost = || Answer::Failed("the model's worker has ended. `ctl status` says why".into());
        let delivery = self.inbox.recv().await;
        delivery.unwrap_or_else(|| Delivery::Answer(lost()))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.worker.order(Order::Cancel { id: self.id });
    }
}
