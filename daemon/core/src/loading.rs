//! Takes surveyed models to a running worker: probe, make room, book, dry run, lease, spawn.
//!
//! They get room in order of arrival, and one at a time may evict. But a model that has room beside
//! those ahead of it goes on at once, so nothing that hangs holds it up.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use berth_plan::{Margins, Planned, Usage};
use berth_protocol::{Counts, Load, PinStats};

use crate::admission::{Admission, AdmissionStage, EvictionRank, RoomSearch, SearchInputs};
use crate::candidate::PlacementError;
use crate::eviction::Room;
use crate::model::{FailureKind, LoadReason, LoadState, MissingDevice, Model, Worker, WorkerState};
use crate::{Action, Core, TokenizerCheck, WorkerId};

/// A running worker gives back pinned memory sooner, unless it has hung or has very much.
const LEASE_WAIT: Duration = Duration::from_secs(2);

impl Core {
    pub(crate) fn admit(&mut self) {
        for (name, model) in &self.models {
            if let LoadState::Queued(worker) = model.load_state {
                self.admissions.entry(worker).or_insert_with(|| Admission {
                    model: name.clone(),
                    worker,
                    stage: AdmissionStage::Room(RoomSearch {
                        probe: self.probes.take_ahead(name),
                        ..RoomSearch::default()
                    }),
                    margins: Margins::default(),
                    waits_for: None,
                });
            }
        }
        for worker in Vec::from_iter(self.admissions.keys().copied()) {
            let admission = self
                .admissions
                .remove(&worker)
                .and_then(|it| self.advance(it));
            self.admissions.extend(admission.map(|it| (worker, it)));
        }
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
            AdmissionStage::Room(search) => self.seek_room(&mut admission, search)?,
            AdmissionStage::Leasing(planned, until) => {
                self.lease_and_spawn(&mut admission, planned, until)?
            }
        };
        Some(admission)
    }

    fn is_queued(&self, admission: &Admission) -> bool {
        self.models
            .get(&admission.model)
            .is_some_and(|model| model.load_state == LoadState::Queued(admission.worker))
    }

    /// The loads before this one that need others' room. `None` while one of them is about to look.
    fn ahead_of(&self, worker: WorkerId) -> Option<Vec<(WorkerId, Vec<WorkerId>)>> {
        let earlier = self
            .admissions
            .range(..worker)
            .filter_map(|(&id, it)| Some((id, it.search()?)));
        // One that waits for a lent device to answer may wait long.
        let earlier = earlier.filter(|(_, it)| {
            it.victims.is_some()
                || it
                    .probe
                    .as_ref()
                    .is_none_or(|it| !self.probes.lacks_only_lent(it))
        });
        earlier
            .map(|(id, search)| Some((id, search.victims.clone()?)))
            .collect()
    }

    fn seek_room(
        &mut self,
        admission: &mut Admission,
        mut search: RoomSearch,
    ) -> Option<AdmissionStage> {
        let is_probed = search
            .probe
            .as_ref()
            .is_some_and(|it| self.probes.is_settled(it));
        let Some(ahead) = self.ahead_of(admission.worker).filter(|_| is_probed) else {
            return Some(AdmissionStage::Room(search));
        };
        let drain_at = *search
            .drain_at
            .get_or_insert(self.now + self.config.limits.wait);
        let inputs = SearchInputs {
            others: self.eviction_order(&admission.model),
            ahead,
            is_overdue: self.now >= drain_at,
        };
        if search.last_inputs.as_ref() == Some(&inputs) {
            return Some(AdmissionStage::Room(search));
        }
        let candidates: Vec<_> = inputs.others.iter().map(|&(_, worker)| worker).collect();
        let room = match self.find_room(&admission.model, &admission.margins, &candidates) {
            Ok(Room::Found(planned))
                if !self.leaves_room(admission.worker, &planned, &inputs.ahead) =>
            {
                Ok(Room::After(Vec::new()))
            }
            room => room,
        };
        let model = self.models.get_mut(&admission.model)?;
        let missing = model.missing.take();
        admission.waits_for = None;
        match room {
            Ok(Room::Found(planned)) => {
                self.ledger.book(admission.worker, &planned);
                // A dry run learns what a device's back end adds, and confirms the room for a
                // repacked copy, which cannot be paged out.
                if planned.placement.devices.is_empty() && planned.placement.repacking.is_none() {
                    return self.lease_and_spawn(admission, planned, self.now + LEASE_WAIT);
                }
                let dry_run = Action::DryRun(
                    admission.worker,
                    model.named_spec(),
                    planned.placement.clone(),
                );
                self.actions.push(dry_run);
                Some(AdmissionStage::DryRun(planned))
            }
            Ok(Room::After(victims)) => {
                let is_repeatable = self.wait_for_room(admission, &inputs, &victims)?;
                (search.last_inputs, search.victims) =
                    (is_repeatable.then_some(inputs), Some(victims));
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

    /// Evicts the victims when the time has come. `None` if the load is given up, and else whether
    /// nothing can change before its inputs do.
    fn wait_for_room(
        &mut self,
        admission: &mut Admission,
        inputs: &SearchInputs,
        victims: &[WorkerId],
    ) -> Option<bool> {
        let has = |rank| {
            victims
                .iter()
                .any(|&it| inputs.others.contains(&(rank, it)))
        };
        let model = self.models.get_mut(&admission.model)?;
        // Room is reckoned with a margin beside a model that is loading, so there may yet be enough.
        let may_stop_waiting = inputs.is_overdue && model.may_evict();
        let coming = inputs.others.iter().filter(|(rank, id)| {
            *rank == EvictionRank::Coming && (victims.contains(id) || !may_stop_waiting)
        });
        let awaited = inputs
            .ahead
            .iter()
            .map(|it| it.0)
            .chain(coming.map(|it| it.1))
            .next();
        if let Some(other) = awaited.and_then(|id| self.admissions.get(&id)) {
            admission.waits_for = Some(format!(
                "{} is waiting for {} to load",
                admission.model, other.model
            ));
            return Some(true);
        }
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
        if surveyed.tokenizer != TokenizerCheck::Passed {
            if mem::replace(&mut surveyed.tokenizer, TokenizerCheck::Running) == TokenizerCheck::Due
            {
                let stamp = surveyed.stamp;
                self.actions
                    .push(Action::CheckTokenizer(model.named_spec(), stamp));
            }
            return Some(false);
        }
        // While one victim is busy the idle ones stay, as their going would not yet help.
        let evict = inputs.is_overdue || !has(EvictionRank::Busy);
        admission.waits_for = Some(self.make_room(&admission.model, victims, evict));
        Some(true)
    }

    pub(crate) fn dry_run_ended(&mut self, worker: WorkerId, outcome: Result<Usage, String>) {
        let Some(mut admission) = self.admissions.remove(&worker) else {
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
                Some(AdmissionStage::Leasing(
                    Box::new(measured),
                    self.now + LEASE_WAIT,
                ))
            }
            Ok(None) => {
                self.release(admission.worker);
                Some(AdmissionStage::Room(RoomSearch::default()))
            }
            Err(cause) => self.refuse(&admission, cause),
        };
        self.admissions
            .extend(stage.map(|stage| (worker, Admission { stage, ..admission })));
    }

    fn lease_and_spawn(
        &mut self,
        admission: &mut Admission,
        planned: Box<Planned>,
        until: Instant,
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
        let has_limit = limit.is_none_or(|limit| limit >= self.leases.whole_pages(demand.min));
        let lease = has_limit.then(|| {
            self.leases.claim(admission.worker, demand, limit);
            self.leases.start(admission.worker, self.now >= until)
        });
        let Some(lease) = lease.flatten() else {
            let holds = |model: &&Model| {
                model
                    .workers
                    .iter()
                    .any(|it| self.leases.is_shrinking(it.id))
            };
            let holders = Vec::from_iter(
                self.models
                    .values()
                    .filter(holds)
                    .map(|it| it.name.as_str()),
            )
            .join(" and ");
            admission.waits_for = (!holders.is_empty()).then(|| {
                format!(
                    "{} is waiting for {holders} to give back pinned memory",
                    admission.model
                )
            });
            return Some(AdmissionStage::Leasing(planned, until));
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
