//! Finds room for a model beside the running workers, and evicts those that are in its way.

use berth_config::LoadTrigger;
use berth_plan::{Margins, Planned};

use crate::admission::{AdmissionStage, EvictionRank};
use crate::candidate::{LoadCandidate, PlacementError, choose_victims};
use crate::model::{LoadReason, Model, Worker};
use crate::workers::REPLACED;
use crate::{Core, WorkerId};

pub enum Room {
    Found(Box<Planned>),
    After(Vec<WorkerId>),
}

impl Core {
    /// Every booking that can end, in the order of eviction: by rank, then least recently used.
    pub(crate) fn eviction_order(&self, newcomer: &str) -> Vec<(EvictionRank, WorkerId)> {
        let rank = |model: &Model, worker: &Worker| match worker {
            _ if worker.is_leaving() => EvictionRank::Leaving,
            _ if worker.is_loading() => EvictionRank::Coming,
            _ if model.name == newcomer => EvictionRank::Predecessor,
            _ if worker.is_idle() => EvictionRank::Idle,
            _ => EvictionRank::Busy,
        };
        let ranked = self.models.values().flat_map(|model| {
            let workers = model.living();
            workers.map(move |worker| (rank(model, worker), worker.last_used, worker.id))
        });
        let booked = self.admissions.values().filter(|it| {
            matches!(
                it.stage,
                AdmissionStage::DryRun(_) | AdmissionStage::Leasing(..)
            )
        });
        let mut ranked: Vec<_> = ranked
            .chain(booked.map(|it| (EvictionRank::Coming, self.now, it.worker)))
            .collect();
        ranked.sort();
        let ranked = ranked.into_iter();
        ranked.map(|(rank, _, id)| (rank, id)).collect()
    }

    fn candidate<'c>(&'c self, name: &'c str, margins: &'c Margins) -> Option<LoadCandidate<'c>> {
        let model = self.models.get(name)?;
        let survey = &model.surveyed.as_ref()?.survey;
        Some(LoadCandidate {
            name,
            config: &model.config,
            survey,
            pin_cap: self.leases.cap(),
            margins,
        })
    }

    /// Whether the loads `ahead` would still need no more than their victims' room, beside this plan.
    /// Otherwise they might wait for ever.
    pub(crate) fn leaves_room(
        &self,
        worker: WorkerId,
        planned: &Planned,
        ahead: &[(WorkerId, Vec<WorkerId>)],
    ) -> bool {
        let mut ledger = self.ledger.clone();
        ledger.book(worker, planned);
        ahead.iter().all(|(earlier, victims)| {
            let earlier = &self.admissions[earlier];
            let candidate = self.candidate(&earlier.model, &earlier.margins);
            candidate
                .and_then(|it| it.beside(&ledger, victims, &it.alone(&ledger).ok()?))
                .is_some()
        })
    }

    pub(crate) fn find_room(
        &self,
        name: &str,
        margins: &Margins,
        candidates: &[WorkerId],
    ) -> Result<Room, PlacementError> {
        let candidate = self
            .candidate(name, margins)
            .expect("a queued model is surveyed");
        let (alone, everyone) = (candidate.alone(&self.ledger)?, self.ledger.workers());
        self.check_minimum(name, alone.placement.pin.min, &everyone)
            .map_err(PlacementError::Refused)?;
        if everyone.is_empty() {
            return Ok(Room::Found(Box::new(alone)));
        }
        let beside = |gone: &[WorkerId]| {
            let planned = candidate.beside(&self.ledger, gone, &alone)?;
            let minimum = planned.placement.pin.min;
            self.check_minimum(name, minimum, gone)
                .ok()
                .map(|()| planned)
        };
        if let Some(planned) = beside(&[]) {
            return Ok(Room::Found(Box::new(planned)));
        }
        match self.workers().find(|worker| worker.is_stuck()) {
            Some(stuck) if beside(candidates).is_none() => Err(PlacementError::Missing(format!(
                "{name} is waiting for room: {}",
                stuck.stuck_text()
            ))),
            _ => Ok(Room::After(choose_victims(candidates, |gone| {
                beside(gone).is_some()
            }))),
        }
    }

    /// Retires the victims if `evict` is set, and says what the newcomer waits for.
    pub(crate) fn make_room(
        &mut self,
        newcomer: &str,
        victims: &[WorkerId],
        evict: bool,
    ) -> String {
        let mut names = Vec::new();
        for (name, model) in &mut self.models {
            let (named, why) = match name == newcomer {
                true => ("its old worker", REPLACED.into()),
                false => (name.as_str(), format!("{newcomer} needs its room")),
            };
            let workers = model.workers.iter_mut();
            for worker in workers.filter(|worker| victims.contains(&worker.id)) {
                names.push(named);
                if evict {
                    worker.retire(&why, &mut self.actions);
                }
            }
        }
        names.dedup();
        let names = names.join(" and ");
        format!("{newcomer} is waiting for the room of {names}")
    }
}

impl Model {
    /// A model that is restored with no caller waiting evicts nobody, or each of its crashes would
    /// unload others. `load = "at-start"` may evict, until its first failure.
    pub(crate) fn may_evict(&self) -> bool {
        !matches!(self.load_reason, Some(LoadReason::Restore { .. }))
            || !self.waiters.is_empty()
            || (self.config.load == LoadTrigger::AtStart && self.failure.is_none())
    }
}
