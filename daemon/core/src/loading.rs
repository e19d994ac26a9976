//! Takes surveyed models, one at a time and in order of arrival, to a running worker: probe, make
//! room, book, dry run, lease, spawn.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use berth_plan::{Margins, Planned, Usage};
use berth_protocol::{Counts, Load, PinStats};

use crate::admission::{Admission, AdmissionStage, EvictionRank, ProbeState, RoomSearch};
use crate::candidate::PlacementError;
use crate::eviction::Room;
use crate::model::{FailureKind, LoadReason, LoadState, MissingDevice, Worker, WorkerState};
use crate::{Action, Core, TokenizerCheck};

impl Core {
    pub(crate) fn admit(&mut self) {
        while let Some(admission) = self.admission.take().or_else(|| self.next_in_queue()) {
            self.admission = self.advance(admission);
            if self.admission.is_some() {
                break;
            }
        }
    }

    fn next_in_queue(&mut self) -> Option<Admission> {
        let queued = self
            .models
            .iter()
            .filter_map(|(name, model)| match model.load_state {
                LoadState::Queued(worker) => Some((worker, name)),
                _ => None,
            });
        let (worker, name) = queued.min()?;
        let probe = match self.probes.take_ahead(name) {
            true => ProbeState::Fresh,
            false => ProbeState::Stale,
        };
        Some(Admission {
            model: name.clone(),
            worker,
            stage: AdmissionStage::Room(RoomSearch {
                probe,
                ..RoomSearch::default()
            }),
            margins: Margins::default(),
        })
    }

    /// Takes it as far as it can go now. `None` once it has loaded, failed or been called off.
    fn advance(&mut self, mut admission: Admission) -> Option<Admission> {
        admission.stage = match mem::replace(&mut admission.stage, AdmissionStage::Loading) {
            // The dry run has the devices until it ends, even for a load that is called off.
            dry_run @ AdmissionStage::DryRun(_) => dry_run,
            AdmissionStage::Loading => {
                let worker = self.workers().find(|it| it.id == admission.worker)?;
                worker.is_loading().then_some(AdmissionStage::Loading)?
            }
            _ if !self.is_queued(&admission) => {
                self.release(admission.worker);
                return None;
            }
            AdmissionStage::Room(search) => self.seek_room(&admission, search)?,
            AdmissionStage::Leasing(planned) => self.lease_and_spawn(&admission, planned)?,
        };
        Some(admission)
    }

    fn is_queued(&self, admission: &Admission) -> bool {
        self.models
            .get(&admission.model)
            .is_some_and(|model| model.load_state == LoadState::Queued(admission.worker))
    }

    fn seek_room(
        &mut self,
        admission: &Admission,
        mut search: RoomSearch,
    ) -> Option<AdmissionStage> {
        // A probe that runs may yet connect to a lent device, so nothing is booked meanwhile.
        if search.probe != ProbeState::Fresh || self.probes.is_running() {
            return Some(AdmissionStage::Room(search));
        }
        if self.models[&admission.model].surveyed.as_ref()?.tokenizer == TokenizerCheck::Running {
            return Some(AdmissionStage::Room(search));
        }
        let drain_at = *search
            .drain_at
            .get_or_insert(self.now + self.config.limits.wait);
        let (others, overdue) = (self.eviction_order(&admission.model), self.now >= drain_at);
        if search.last_inputs.replace((others.clone(), overdue)) == search.last_inputs {
            return Some(AdmissionStage::Room(search));
        }
        let candidates: Vec<_> = others.iter().map(|&(_, worker)| worker).collect();
        let room = self.find_room(&admission.model, &admission.margins, &candidates);
        let model = self.models.get_mut(&admission.model)?;
        let missing = model.missing.take();
        match room {
            Ok(Room::Found(planned)) => {
                self.ledger.book(admission.worker, &planned);
                // A dry run learns what a device's back end adds, and confirms the room for a
                // repacked copy, which cannot be paged out.
                if planned.placement.devices.is_empty() && planned.placement.repacking.is_none() {
                    return self.lease_and_spawn(admission, planned);
                }
                let dry_run = Action::DryRun(model.named_spec(), planned.placement.clone());
                self.actions.push(dry_run);
                Some(AdmissionStage::DryRun(planned))
            }
            Ok(Room::After(victims)) => {
                let has = |rank| victims.iter().any(|&it| others.contains(&(rank, it)));
                if !model.may_evict() && (has(EvictionRank::Idle) || has(EvictionRank::Busy)) {
                    let name = &model.name;
                    tracing::warn!(
                        model = name,
                        "{name} is not loaded again: others have its room"
                    );
                    model.load_reason = None;
                    model.leave_queue();
                    return None;
                }
                let surveyed = model.surveyed.as_mut()?;
                if surveyed.tokenizer == TokenizerCheck::Due {
                    surveyed.tokenizer = TokenizerCheck::Running;
                    let stamp = surveyed.stamp;
                    self.actions
                        .push(Action::CheckTokenizer(model.named_spec(), stamp));
                    search.last_inputs = None;
                    return Some(AdmissionStage::Room(search));
                }
                // While one victim is busy the idle ones stay, as their going would not yet help.
                let evict = overdue || !has(EvictionRank::Busy);
                search.waits_for = Some(self.make_room(&admission.model, &victims, evict));
                Some(AdmissionStage::Room(search))
            }
            Err(PlacementError::Missing(reason)) => {
                if missing.is_none() {
                    tracing::warn!(model = model.name, "{reason}");
                }
                // Probes are frequent while a driver may be starting, and then grow rare.
                let since = missing.map_or(self.now, |missing| missing.since);
                let pause =
                    ((self.now - since) / 4).clamp(Duration::from_secs(1), Duration::from_secs(30));
                model.missing = Some(MissingDevice {
                    reason,
                    since,
                    retry_at: self.now + pause,
                });
                model.load_reason.get_or_insert(LoadReason::FirstLoad);
                model.leave_queue();
                None
            }
            Err(PlacementError::Refused(cause)) => self.refuse(admission, cause),
        }
    }

    pub(crate) fn dry_run_ended(&mut self, outcome: Result<Usage, String>) {
        let Some(mut admission) = self.admission.take() else {
            return;
        };
        let AdmissionStage::DryRun(planned) =
            mem::replace(&mut admission.stage, AdmissionStage::Loading)
        else {
            unreachable!("an admission stays at its dry run until that ends");
        };
        if !self.is_queued(&admission) {
            return self.release(admission.worker);
        }
        let name = &admission.model;
        let checked = outcome
            .map_err(|cause| format!("{name} cannot load: {cause}"))
            .and_then(|usage| admission.margins.check(name, &planned, &usage));
        let stage = match checked {
            Ok(Some(measured)) => {
                self.ledger.correct(admission.worker, &measured);
                Some(AdmissionStage::Leasing(Box::new(measured)))
            }
            Ok(None) => {
                self.release(admission.worker);
                Some(AdmissionStage::Room(RoomSearch::default()))
            }
            Err(cause) => self.refuse(&admission, cause),
        };
        self.admission = stage.map(|stage| Admission { stage, ..admission });
    }

    fn lease_and_spawn(
        &mut self,
        admission: &Admission,
        planned: Box<Planned>,
    ) -> Option<AdmissionStage> {
        // The cap may have been lowered since room was found.
        let demand = planned.placement.pin;
        if let Err(cause) = self.check_minimum(&admission.model, demand.min, &[]) {
            return self.refuse(admission, cause);
        }
        let model = self.models.get_mut(&admission.model)?;
        let pinning = model.config.pinning;
        let workers = model.workers.iter();
        let held: u64 = workers.map(|older| self.leases.may_lock(older.id)).sum();
        let limit = pinning.limit.map(|limit| limit.saturating_sub(held));
        if limit.is_some_and(|limit| limit < self.leases.whole_pages(demand.min)) {
            return Some(AdmissionStage::Leasing(planned));
        }
        self.leases.claim(admission.worker, demand, limit);
        let Some(lease) = self.leases.start(admission.worker) else {
            return Some(AdmissionStage::Leasing(planned));
        };
        let surveyed = model.surveyed.clone()?;
        let failure = model.failure.as_ref();
        let live = pinning.live_settings(lease);
        self.actions.push(Action::Spawn {
            worker: admission.worker,
            model: admission.model.clone(),
            load: Box::new(Load {
                spec: model.config.setup.spec.clone(),
                placement: planned.placement.clone(),
                heat_dir: Some(self.config.state_dir.join("heat")),
                live,
            }),
            is_restart: failure.is_some_and(|failure| failure.kind != FailureKind::CannotLoad),
        });
        model.load_state = LoadState::Idle;
        model.workers.push(Worker {
            id: admission.worker,
            state: WorkerState::Loading(0.0),
            pid: None,
            setup: model.config.setup.clone(),
            defaults: model.config.defaults.clone(),
            survey: surveyed.survey,
            planned: *planned,
            pins: PinStats {
                demand,
                ..PinStats::default()
            },
            counts: Counts::default(),
            callers: BTreeSet::new(),
            started: self.now,
            last_used: self.now,
            live,
            shrink_by: None,
        });
        Some(AdmissionStage::Loading)
    }

    fn refuse(&mut self, admission: &Admission, cause: String) -> Option<AdmissionStage> {
        self.release(admission.worker);
        let model = self.models.get_mut(&admission.model)?;
        model.fail(cause, model.stamp(), self.now, &mut self.actions);
        None
    }
}
