//! Read-only views of the core, for `ctl status`, `ctl list` and the metrics.

use std::sync::Arc;

use berth_api::{ListedModel, ModelState, ModelStatus, PinStatus, PinnedBy, Status};
use berth_config::{Config, ModelConfig};
use berth_protocol::RequestDefaults;

use crate::model::{LoadReason, LoadState, Model, Worker, WorkerState};
use crate::{Core, Ledger, WorkerId};

impl Core {
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn config_is_rejected(&self) -> bool {
        self.config_error.is_some()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn pin_cap(&self) -> u64 {
        self.leases.cap()
    }

    pub fn model_config(&self, name: &str) -> Option<&ModelConfig> {
        self.models
            .get(name)
            .filter(|model| !model.removed)
            .map(|model| &model.config)
    }

    pub fn request_defaults(&self, id: WorkerId) -> Option<Arc<RequestDefaults>> {
        let worker = self.workers().find(|worker| worker.id == id)?;
        Some(worker.defaults.clone())
    }

    pub fn status(&self) -> Status {
        Status {
            pin: PinStatus {
                cap: self.leases.cap(),
                used: self.pinned(),
                peak: self.pin_peak,
                notes: self.host.pin_notes(self.config.pin_cap),
            },
            config_error: self.config_error.clone(),
            devices: self.ledger.device_status(&self.config.hardware),
            host: self.ledger.host_status(&self.config.hardware),
            models: self
                .models
                .keys()
                .filter_map(|name| self.model_status(name))
                .collect(),
        }
    }

    /// Without sizes, which take a look at the files.
    pub fn list(&self) -> Vec<ListedModel> {
        let listed = self.known_models().map(|(name, model)| ListedModel {
            name: name.clone(),
            origin: model.origin,
            state: self.state(model).0,
            path: model.config.setup.path().to_owned(),
            size: None,
        });
        listed.collect()
    }

    pub fn model_status(&self, name: &str) -> Option<ModelStatus> {
        let model = self.models.get(name)?;
        let (state, reason) = self.state(model);
        let unloaded = ModelStatus {
            name: name.into(),
            state,
            reason,
            queued: model.waiters.len() as u64,
            ..ModelStatus::default()
        };
        let Some(worker) = model.shown_worker() else {
            return Some(unloaded);
        };
        let sum = |bytes: fn(&Worker) -> u64| model.workers.iter().map(bytes).sum();
        let pinned_by = PinnedBy {
            weights: sum(|worker| worker.pins.pinned.weights),
            staging: sum(|worker| worker.pins.pinned.staging),
            engine: sum(|worker| worker.pins.pinned.engine),
        };
        let used_cache = worker.counts.cache.filter(|cache| cache.uses > 0);
        Some(ModelStatus {
            progress: match worker.state {
                WorkerState::Loading(share) => Some(share),
                _ => None,
            },
            pid: worker.pid,
            plan: Some(worker.planned.plan.clone()),
            active: model.active() as u64,
            lease: sum(|worker| worker.live.lease),
            pinned: pinned_by.total(),
            pinned_by,
            pin_note: worker.pins.note.clone(),
            tokens: worker.counts.tokens,
            cache: worker.counts.cache,
            hit_rate: used_cache.map(|cache| cache.hits as f64 / cache.uses as f64),
            ..unloaded
        })
    }

    fn state(&self, model: &Model) -> (ModelState, Option<String>) {
        match model.shown_worker().map(|worker| &worker.state) {
            Some(WorkerState::Loading(_)) => return (ModelState::Loading, None),
            Some(WorkerState::Ready) => return (ModelState::Ready, model.why_outdated()),
            Some(WorkerState::Draining(why) | WorkerState::Stopping(why)) => {
                return (ModelState::Draining, Some(why.clone()));
            }
            Some(WorkerState::Stuck) | None => {}
        }
        let queued = matches!(model.load_state, LoadState::Queued(_));
        let waits_for = match model.load_state {
            LoadState::Queued(worker) => self
                .admissions
                .get(&worker)
                .and_then(|it| it.waits_for.clone()),
            _ => None,
        };
        let missing = model.missing.as_ref().map(|missing| missing.reason.clone());
        match (missing.or(waits_for), &model.failure) {
            (Some(reason), _) => (ModelState::Waiting, Some(reason)),
            (None, Some(failure)) if !queued => (ModelState::Failed, Some(failure.cause.clone())),
            _ if model.is_needed() => (ModelState::Loading, None),
            _ => (ModelState::Unloaded, None),
        }
    }
}

impl Model {
    /// The one that answers, or will, or else the last to go.
    fn shown_worker(&self) -> Option<&Worker> {
        self.staying().next().or(self.living().last())
    }

    /// Why it answers with settings that no longer hold, if it does.
    fn why_outdated(&self) -> Option<String> {
        let why = match (&self.missing, &self.failure) {
            _ if let Some(fallback) = &self.fallback => &fallback.cause,
            _ if !self.serves_old_settings() => return None,
            (Some(missing), _) => &missing.reason,
            (None, Some(failure)) if self.load_reason != Some(LoadReason::Replacement) => {
                &failure.cause
            }
            _ => "a new worker is on its way",
        };
        Some(format!("it has its earlier settings: {why}"))
    }
}
