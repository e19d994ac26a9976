//! Looks for a newcomer's room among the running workers, and clears it.

use berth_plan::{Margins, Planned};

use super::admission::Standing;
use super::model::{Model, Want, Worker};
use super::room::{Applicant, Obstacle, choose_victims};
use super::workers::REPLACED;
use super::{Core, WorkerId};
use berth_config::LoadMode;

pub enum Room {
    Found(Box<Planned>),
    After(Vec<WorkerId>),
}

impl Core {
    /// Every worker that can end, the first to be given up first: by standing, then least recently
    /// used.
    pub(super) fn standings(&self, newcomer: &str) -> Vec<(Standing, WorkerId)> {
        let standing = |model: &Model, worker: &Worker| match worker {
            _ if worker.is_leaving() => Standing::Leaving,
            _ if model.name == newcomer => Standing::Predecessor,
            _ if worker.is_idle() => Standing::Idle,
            _ => Standing::Busy,
        };
        let ranked = self.models.values().flat_map(|model| {
            let workers = model.living();
            workers.map(move |worker| (standing(model, worker), worker.last_used, worker.id))
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort();
        let ranked = ranked.into_iter();
        ranked.map(|(standing, _, id)| (standing, id)).collect()
    }

    pub(super) fn find_room(
        &self,
        name: &str,
        margins: &Margins,
        candidates: &[WorkerId],
    ) -> Result<Room, Obstacle> {
        let model = &self.models[name];
        let surveyed = model.surveyed.as_ref();
        let applicant = Applicant {
            name,
            config: &model.config,
            survey: &surveyed.expect("a model in line is surveyed").survey,
            pin_cap: self.leases.cap(),
            margins,
        };
        let (alone, everyone) = (applicant.alone(&self.ledger)?, self.ledger.workers());
        self.check_floor(name, alone.placement.pin.min, &everyone)
            .map_err(Obstacle::Refused)?;
        if everyone.is_empty() {
            return Ok(Room::Found(Box::new(alone)));
        }
        let beside = |gone: &[WorkerId]| {
            let planned = applicant.beside(&self.ledger, gone, &alone)?;
            let floor = planned.placement.pin.min;
            self.check_floor(name, floor, gone).ok().map(|()| planned)
        };
        if let Some(planned) = beside(&[]) {
            return Ok(Room::Found(Box::new(planned)));
        }
        match self.workers().find(|worker| worker.is_stuck()) {
            Some(stuck) if beside(candidates).is_none() => Err(Obstacle::Missing(format!(
                "{name} is waiting for room: {}",
                stuck.stuck_text()
            ))),
            _ => Ok(Room::After(choose_victims(candidates, |gone| {
                beside(gone).is_some()
            }))),
        }
    }

    /// Says what the newcomer waits for.
    pub(super) fn make_room(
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
    /// One that comes back unasked takes no room from others, or each of its deaths would cost
    /// them their place. The config's word counts as asking once.
    pub(super) fn may_evict(&self) -> bool {
        !matches!(self.wanted, Some(Want::Return { .. }))
            || !self.waiters.is_empty()
            || (self.config.load == LoadMode::AtStart && self.failure.is_none())
    }
}
