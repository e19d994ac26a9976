//! The counters and histograms, as requests and workers add to them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use berth_api::Rejection;
use berth_protocol::{Answer, Counts, RequestError};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;

/// From a cached prompt on a GPU to the load of a huge model from a slow disk.
const SECONDS: [f64; 16] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 1200.0,
];

/// The log starts before any other meter, and counts these itself.
pub static DROPPED_LOG_LINES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Metrics {
    /// Such names are any client's text, so they are no label.
    pub unknown_models: Counter,
    models: Mutex<BTreeMap<String, Arc<ModelMeters>>>,
}

#[derive(Debug, Default)]
pub struct ModelMeters {
    pub worker_starts: Counter,
    pub worker_restarts: Counter,
    pub worker_failures: Counter,
    pub(super) requests: [Counter; Outcome::ALL.len()],
    pub(super) prompt_tokens: Counter,
    pub(super) cached_tokens: Counter,
    pub(super) generated_tokens: Counter,
    pub(super) evaluated_tokens: Counter,
    pub(super) expert_uses: Counter,
    pub(super) expert_hits: Counter,
    pub(super) expert_uploads: Counter,
    pub(super) queue_wait: Latency,
    pub(super) first_token: Latency,
    pub(super) whole_request: Latency,
}

#[derive(Debug)]
pub(super) struct Latency(pub Histogram);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(SECONDS))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Ok,
    Refused,
    QueueFull,
    Unavailable,
    Failed,
    Cancelled,
}

impl Outcome {
    /// With their labels, in the order of their numbers.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Ok, "ok"),
        (Self::Refused, "refused"),
        (Self::QueueFull, "queue_full"),
        (Self::Unavailable, "unavailable"),
        (Self::Failed, "failed"),
        (Self::Cancelled, "cancelled"),
    ];
}

impl Metrics {
    /// Call it only with a name that the core knows.
    pub fn of(&self, model: &str) -> Arc<ModelMeters> {
        self.models().entry(model.into()).or_default().clone()
    }

    pub(super) fn models(&self) -> MutexGuard<'_, BTreeMap<String, Arc<ModelMeters>>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ModelMeters {
    /// A worker's totals begin with its load, and these outlast it.
    pub fn count(&self, before: Counts, now: Counts) {
        let totals = |counts: Counts| {
            let cache = counts.cache.unwrap_or_default();
            [counts.tokens, cache.uses, cache.hits, cache.uploads]
        };
        let counters = [
            &self.evaluated_tokens,
            &self.expert_uses,
            &self.expert_hits,
            &self.expert_uploads,
        ];
        for ((counter, now), before) in counters.iter().zip(totals(now)).zip(totals(before)) {
            counter.inc_by(now.saturating_sub(before));
        }
    }
}

/// Follows one request, and counts it exactly once: as cancelled, if it is dropped before its end.
pub struct RequestMeter {
    meters: Arc<ModelMeters>,
    arrived: Instant,
    state: RequestState,
}

#[derive(Clone, Copy, PartialEq)]
enum RequestState {
    Waiting,
    Begun,
    Answering,
    Over,
}

impl RequestMeter {
    pub fn new(meters: Arc<ModelMeters>) -> Self {
        Self {
            meters,
            arrived: Instant::now(),
            state: RequestState::Waiting,
        }
    }

    pub fn begin(&mut self) {
        if self.state == RequestState::Waiting {
            self.state = RequestState::Begun;
            self.observe(&self.meters.queue_wait);
        }
    }

    pub fn record(&mut self, answer: &Result<Answer, RequestError>) {
        match answer {
            Ok(Answer::Delta { .. }) if self.state == RequestState::Begun => {
                self.state = RequestState::Answering;
                self.observe(&self.meters.first_token);
            }
            Ok(Answer::Accepted { .. } | Answer::Delta { .. }) => {}
            Ok(Answer::Done { usage }) => {
                // A request that only counts tokens has run nothing.
                if self.state != RequestState::Waiting {
                    let meters = &self.meters;
                    meters.prompt_tokens.inc_by(usage.prompt.into());
                    meters.cached_tokens.inc_by(usage.cached.into());
                    meters.generated_tokens.inc_by(usage.completion.into());
                    self.observe(&meters.whole_request);
                }
                self.end(Outcome::Ok);
            }
            Err(RequestError::Failed(_)) => self.end(Outcome::Failed),
            Err(_) => self.end(Outcome::Refused),
        }
    }

    pub fn reject(&mut self, rejection: &Rejection) {
        self.end(match rejection {
            Rejection::QueueFull { .. } => Outcome::QueueFull,
            Rejection::Failed(_) => Outcome::Failed,
            _ => Outcome::Unavailable,
        });
    }

    fn observe(&self, latency: &Latency) {
        latency.0.observe(self.arrived.elapsed().as_secs_f64());
    }

    fn end(&mut self, outcome: Outcome) {
        if std::mem::replace(&mut self.state, RequestState::Over) != RequestState::Over {
            self.meters.requests[outcome as usize].inc();
        }
    }
}

impl Drop for RequestMeter {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled);
    }
}
