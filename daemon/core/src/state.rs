//! The core's state, and the order in which it acts on an event.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::time::Instant;

use berth_api::Rejection;
use berth_config::{Config, HostLimits};

use crate::admission::Admission;
use crate::leases::Leases;
use crate::model::{LoadState, Model};
use crate::probes::Probes;
use crate::{Action, CallerId, Event, Ledger, SavedModel, WorkerId};

pub struct Core {
    pub(crate) config: Config,
    pub(crate) config_error: Option<String>,
    pub(crate) host: HostLimits,
    pub(crate) pulled: BTreeMap<String, PathBuf>,
    pub(crate) models: BTreeMap<String, Model>,
    pub(crate) ledger: Ledger,
    pub(crate) leases: Leases,
    pub(crate) pin_peak: u64,
    /// The models that are being given room and loaded, in order of arrival.
    pub(crate) admissions: BTreeMap<WorkerId, Admission>,
    pub(crate) probes: Probes,
    pub(crate) pending_reloads: Vec<PendingReload>,
    /// As last stored.
    pub(crate) saved: Vec<SavedModel>,
    /// Once the daemon is stopping: when running requests are cut off.
    pub(crate) stop_by: Option<Instant>,
    pub(crate) next_worker: u64,
    pub(crate) now: Instant,
    pub(crate) actions: Vec<Action>,
}

/// A caller who waits for a new config to reach the workers.
pub struct PendingReload {
    pub caller: CallerId,
    pub pending: Vec<String>,
    /// A sentence for each model that has reached its outcome. An error is a change that did not apply.
    pub outcomes: Vec<Result<String, String>>,
}

impl Core {
    pub fn new(config: Config, host: HostLimits, now: Instant) -> Self {
        let mut core = Self {
            leases: Leases::new(host.pin_cap(config.pin_cap), host.page),
            config,
            config_error: None,
            host,
            pulled: BTreeMap::new(),
            models: BTreeMap::new(),
            ledger: Ledger::new(host),
            pin_peak: 0,
            admissions: BTreeMap::new(),
            probes: Probes::default(),
            pending_reloads: Vec::new(),
            saved: Vec::new(),
            stop_by: None,
            next_worker: 0,
            now,
            actions: Vec::new(),
        };
        core.update_catalogue(&[]);
        core.probes.request(core.config.hardware.remotes());
        core
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Request(caller, request) => {
                if let Err(rejection) = self.ask(caller, request) {
                    self.actions.push(Action::Reply(caller, Err(rejection)));
                }
            }
            Event::Leave(caller) => self.leave(caller),
            Event::Surveyed(model, outcome) => self.surveyed(model, outcome),
            Event::TokenizerChecked(model, stamp, outcome) => {
                self.tokenizer_checked(&model.name, stamp, outcome)
            }
            Event::Probed(probe) => self.probed(probe),
            Event::DryRunEnded(worker, outcome) => self.dry_run_ended(worker, outcome),
            Event::Worker(worker, report) => self.reported(worker, report),
            Event::Pulled(pulled) => {
                self.pulled = pulled;
                self.update_catalogue(&[]);
            }
            Event::Restore(models) => self.restore(models),
            Event::ConfigRejected(error) => self.config_error = Some(error),
            Event::Stop => self.begin_stop(),
            Event::Tick => {}
        }
        self.serve_waiters();
        self.stop_finished_workers();
        self.start_surveys();
        self.admit();
        self.start_probes();
        self.update_workers();
        self.forget_unloaded();
        self.answer_reloads();
        self.save_loaded_models();
        mem::take(&mut self.actions)
    }

    /// When to send a [`Event::Tick`], if nothing else happens first.
    pub fn next_deadline(&self) -> Option<Instant> {
        let of_models = self.models.values().flat_map(|model| {
            let missing = model.missing.as_ref();
            [
                model.idle_deadline(),
                match model.load_state {
                    LoadState::Surveying(until) => Some(until),
                    _ => None,
                },
                model.workers.iter().filter_map(|it| it.shrink_by).min(),
                model
                    .failure
                    .as_ref()
                    .filter(|_| model.is_needed())
                    .map(|failure| failure.retry_at),
                missing.map(|missing| missing.retry_at),
                missing
                    .and(model.waiters.first())
                    .map(|waiter| waiter.since + self.config.limits.wait),
            ]
        });
        of_models
            .chain(self.admissions.values().map(Admission::deadline))
            .chain([self.stop_by])
            .flatten()
            .filter(|&at| at > self.now)
            .min()
    }

    pub fn is_stopping(&self) -> bool {
        self.stop_by.is_some()
    }

    /// Whether the daemon is stopping and every worker has ended.
    pub fn is_finished(&self) -> bool {
        self.is_stopping() && self.workers().all(|worker| worker.is_stuck())
    }

    fn begin_stop(&mut self) {
        let first = self.stop_by.is_none();
        self.stop_by = Some(if first {
            self.now + self.config.limits.stop
        } else {
            self.now
        });
        for model in self.models.values_mut() {
            model.abandon_load(&Rejection::Stopping, &mut self.actions);
            model.retire(&Rejection::Stopping.to_string(), &mut self.actions);
        }
    }
}
