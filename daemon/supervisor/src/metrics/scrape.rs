//! One reading of every metric, as OpenMetrics text.

use std::fmt;
use std::sync::Arc;

use berth_api::{DeviceStatus, ModelState, ModelStatus, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::meters::{Latency, Metrics, ModelMeters, Outcome};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A metric's name, its help, and where its value is found.
type Row<Of, Value> = (&'static str, &'static str, fn(&Of) -> Value);
type Borrowed<Of, Value> = (&'static str, &'static str, fn(&Of) -> &Value);

#[rustfmt::skip]
const COUNTERS: [Borrowed<ModelMeters, Counter>; 10] = [
    ("prompt_tokens", "Prompt tokens of finished requests, cached ones included", |it| &it.prompt_tokens),
    ("cached_tokens", "Prompt tokens of finished requests that were still cached", |it| &it.cached_tokens),
    ("generated_tokens", "Tokens generated for finished requests", |it| &it.generated_tokens),
    ("evaluated_tokens", "Tokens that went through the model, for any request", |it| &it.evaluated_tokens),
    ("expert_uses", "Uses of a routed expert, where there is an expert cache", |it| &it.expert_uses),
    ("expert_hits", "Uses of an expert that the hot pool served", |it| &it.expert_hits),
    ("expert_uploads", "Experts moved into the hot pool while serving", |it| &it.expert_uploads),
    ("worker_starts", "Workers started, for any reason", |it| &it.worker_starts),
    ("worker_failures", "Workers that died, hung or could not load", |it| &it.worker_failures),
    ("worker_restarts", "Workers started after one had died or hung", |it| &it.worker_restarts),
];

#[rustfmt::skip]
const LATENCIES: [Borrowed<ModelMeters, Latency>; 3] = [
    ("queue_wait_seconds", "From a request's arrival to its first step", |it| &it.queue_wait),
    ("time_to_first_token_seconds", "From a request's arrival to its first output", |it| &it.first_token),
    ("request_duration_seconds", "From a finished request's arrival to its last token", |it| &it.whole_request),
];

#[rustfmt::skip]
const OF_MODELS: [Row<ModelStatus, u64>; 3] = [
    ("requests_queued", "Requests that wait for a worker", |it| it.queued),
    ("requests_active", "Requests that a worker has, running or waiting their turn", |it| it.active),
    ("model_lease_bytes", "A model's part of the pin cap", |it| it.lease),
];

#[rustfmt::skip]
const OF_DEVICES: [Row<DeviceStatus, u64>; 4] = [
    ("device_up", "Whether the last probe found the device", |it| it.missing.is_none().into()),
    ("device_memory_bytes", "A device's memory", |it| it.memory),
    ("device_budget_bytes", "What all models together may use of a device", |it| it.budget),
    ("device_booked_bytes", "What models have booked on a device", |it| it.booked),
];

#[rustfmt::skip]
const OF_DAEMON: [Row<Status, u64>; 7] = [
    ("host_memory_bytes", "RAM, or the cgroup's limit", |it| it.host.memory),
    ("host_budget_bytes", "What all models together may use of the host", |it| it.host.budget),
    ("host_booked_bytes", "What models have booked on the host", |it| it.host.booked),
    ("pin_cap_bytes", "The most that all models together may lock", |it| it.pin.cap),
    ("pinned_bytes", "What all models have locked", |it| it.pin.used),
    ("pinned_peak_bytes", "The most that has been locked at once", |it| it.pin.peak),
    ("config_rejected", "Whether the config on disk is not the one in force", |it| it.config_error.is_some().into()),
];

const STATES: [ModelState; 6] = [
    ModelState::Unloaded,
    ModelState::Waiting,
    ModelState::Loading,
    ModelState::Ready,
    ModelState::Draining,
    ModelState::Failed,
];

impl Metrics {
    /// Every known model has its series from the start, and a model that is gone has none.
    pub fn scrape(&self, status: Status) -> String {
        let meters = status.models.iter().map(|model| self.of(&model.name));
        let meters: Vec<_> = meters.collect();
        self.models().retain(|_, it| Arc::strong_count(it) > 1);

        let mut registry = Registry::with_prefix("berth");
        registry.register(
            "unknown_model_requests",
            "Requests that named no known model",
            self.unknown_models.clone(),
        );
        registry.register(
            "dropped_log_lines",
            "Lines that were dropped because the log was not being read",
            prometheus_client::metrics::counter::ConstCounter::new(
                super::meters::DROPPED_LOG_LINES.load(std::sync::atomic::Ordering::Relaxed),
            ),
        );
        registry.register_collector(Box::new(Scrape { status, meters }));
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("a string takes any text");
        page
    }
}

#[derive(Debug)]
struct Scrape {
    status: Status,
    /// In the order of the status's models.
    meters: Vec<Arc<ModelMeters>>,
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.encode_counts(&mut out)?;
        self.encode_models(&mut out)?;
        for (name, help, value) in OF_DEVICES {
            let devices = self.status.devices.iter();
            let rows = devices.map(|it| ([("device", &*it.name)], ConstGauge::new(value(it))));
            family(&mut out, name, help, rows)?;
        }
        for (name, help, value) in OF_DAEMON {
            let gauge = ConstGauge::new(value(&self.status));
            gauge.encode(out.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}

impl Scrape {
    fn encode_counts(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let labels = self.status.models.iter().map(label);
        let models = || labels.clone().zip(&self.meters);
        let requests = models().flat_map(|(model, it)| {
            Outcome::ALL.map(|(outcome, word)| {
                (
                    [model, ("outcome", word)],
                    it.requests[outcome as usize].clone(),
                )
            })
        });
        family(out, "requests", "Requests that have ended", requests)?;
        for (name, help, counter) in COUNTERS {
            let rows = models().map(|(model, it)| ([model], counter(it).clone()));
            family(out, name, help, rows)?;
        }
        for (name, help, latency) in LATENCIES {
            let rows = models().map(|(model, it)| ([model], latency(it).0.clone()));
            family(out, name, help, rows)?;
        }
        Ok(())
    }

    fn encode_models(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let models = || self.status.models.iter();
        for (name, help, value) in OF_MODELS {
            let rows = models().map(|it| ([label(it)], ConstGauge::new(value(it))));
            family(out, name, help, rows)?;
        }
        let named = STATES.map(|state| (state, state.to_string()));
        let states = models().flat_map(|it| {
            named.iter().map(move |(state, word)| {
                let is_in_it = ConstGauge::new(u64::from(it.state == *state));
                ([label(it), ("state", word.as_str())], is_in_it)
            })
        });
        family(
            out,
            "model_state",
            "1 for the state that a model is in",
            states,
        )?;
        let pinned = models().flat_map(|it| {
            let by = it.pinned_by;
            [
                ("weights", by.weights),
                ("staging", by.staging),
                ("engine", by.engine),
            ]
            .map(|(word, bytes)| ([label(it), ("use", word)], ConstGauge::new(bytes)))
        });
        family(out, "model_pinned_bytes", "What a model has locked", pinned)?;
        let rates = models().filter_map(|it| Some(([label(it)], ConstGauge::new(it.hit_rate?))));
        let help = "The share of expert uses that the hot pool has served since loading";
        family(out, "expert_hit_ratio", help, rates)
    }
}

fn label(model: &ModelStatus) -> (&str, &str) {
    ("model", &model.name)
}

/// The encoder escapes the labels' values.
fn family<'a, M: EncodeMetric + TypedMetric, const LABELS: usize>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    rows: impl Iterator<Item = ([(&'a str, &'a str); LABELS], M)>,
) -> fmt::Result {
    let mut out = out.encode_descriptor(name, help, None, M::TYPE)?;
    for (labels, metric) in rows {
        metric.encode(out.encode_family(&labels)?)?;
    }
    Ok(())
}
