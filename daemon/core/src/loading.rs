//! Takes surveyed models, one at a time and in order of arrival, to a running worker: probe, make
//! room, book, check, lease, spawn.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use berth_plan::{Margins, Planned, Usage};
use berth_protocol::{Counts, Load, PinStats};

use super::admission::{Admission, Freshness, Search, Stage, Standing};
use super::eviction::Room;
use super::leases::Claim;
use super::model::Setback;
use super::model::{Missing, Phase, Step, Want, Worker};
use super::room::Obstacle;
use super::{Action, Core, TokenizerCheck};

impl Core {
    pub(super) fn admit(&mut self) {
        while let Some(admission) = self.admission.take().or_else(|| self.next_in_line()) {
            self.admission = self.advance(admission);
            if self.admission.is_some() {
                break;
            }
        }
    }

    fn next_in_line(&mut self) -> Option<Admission> {
        let in_line = self
            .models
            .iter()
            .filter_map(|(name, model)| match model.step {
                Step::InLine(worker) => Some((worker, name)),
                _ => None,
            });
        let (worker, name) = in_line.min()?;
        let probe = match self.probes.take_ahead(name) {
            true => Freshness::Fresh,
            false => Freshness::Stale,
        };
        Some(Admission {
            model: name.clone(),
            worker,
            stage: Stage::Room(Search {
                probe,
                ..Search::default()
            }),
            margins: Margins::default(),
        })
    }

    /// Takes it as far as it can go now. `None` once it is over, for better or worse.
    fn advance(&mut self, mut admission: Admission) -> Option<Admission> {
        admission.stage = match mem::replace(&mut admission.stage, Stage::Loading) {
            // The dry run has the devices until it ends, even for a load that is called off.
            checking @ Stage::Checking(_) => checking,
            Stage::Loading => {
                let worker = self.workers().find(|it| it.id == admission.worker)?;
                worker.is_loading().then_some(Stage::Loading)?
            }
            _ if !self.is_in_line(&admission) => {
                self.release(admission.worker);
                return None;
            }
            Stage::Room(search) => self.seek_room(&admission, search)?,
            Stage::Leasing(planned) => self.lease_and_spawn(&admission, planned)?,
        };
        Some(admission)
    }

    fn is_in_line(&self, admission: &Admission) -> bool {
        self.models
            .get(&admission.model)
            .is_some_and(|model| model.step == Step::InLine(admission.worker))
    }

    fn seek_room(&mut self, admission: &Admission, mut search: Search) -> Option<Stage> {
        // A probe that runs may yet connect to a lent device, so nothing is booked meanwhile.
        if search.probe != Freshness::Fresh || self.probes.is_running() {
            return Some(Stage::Room(search));
        }
        if self.models[&admission.model].surveyed.as_ref()?.tokenizer == TokenizerCheck::Running {
            return Some(Stage::Room(search));
        }
        let drain_at = *search
            .drain_at
            .get_or_insert(self.now + self.config.limits.wait);
        let (others, overdue) = (self.standings(&admission.model), self.now >= drain_at);
        if search.judged.replace((others.clone(), overdue)) == search.judged {
            return Some(Stage::Room(search));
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
                self.actions.push(Action::Check {
                    model: admission.model.clone(),
                    spec: model.spec().clone(),
                    placement: planned.placement.clone(),
                });
                Some(Stage::Checking(planned))
            }
            Ok(Room::After(victims)) => {
                let has = |standing| victims.iter().any(|&it| others.contains(&(standing, it)));
                if !model.may_evict() && (has(Standing::Idle) || has(Standing::Busy)) {
                    tracing::warn!(
                        model = model.name,
                        "{} is not loaded again: others have its room",
                        model.name
                    );
                    model.wanted = None;
                    model.leave_line();
                    return None;
                }
                let surveyed = model.surveyed.as_mut()?;
                if surveyed.tokenizer == TokenizerCheck::Due {
                    surveyed.tokenizer = TokenizerCheck::Running;
                    self.actions.push(Action::CheckTokenizer {
                        model: admission.model.clone(),
                        spec: model.config.setup.spec.clone(),
                        stamp: surveyed.stamp,
                    });
                    search.judged = None;
                    return Some(Stage::Room(search));
                }
                // While one victim is busy the idle ones stay, as their going would not yet help.
                let evict = overdue || !has(Standing::Busy);
                search.waits_for = Some(self.make_room(&admission.model, &victims, evict));
                Some(Stage::Room(search))
            }
            Err(Obstacle::Missing(reason)) => {
                if missing.is_none() {
                    tracing::warn!(model = model.name, "{reason}");
                }
                // Probes are frequent while a driver may be starting, and then grow rare.
                let since = missing.map_or(self.now, |missing| missing.since);
                let pause =
                    ((self.now - since) / 4).clamp(Duration::from_secs(1), Duration::from_secs(30));
                model.missing = Some(Missing {
                    reason,
                    since,
                    retry_at: self.now + pause,
                });
                model.wanted.get_or_insert(Want::Load);
                model.leave_line();
                None
            }
            Err(Obstacle::Refused(cause)) => self.refuse(admission, cause),
        }
    }

    pub(super) fn checked(&mut self, outcome: Result<Usage, String>) {
        let Some(mut admission) = self.admission.take() else {
            return;
        };
        let Stage::Checking(planned) = mem::replace(&mut admission.stage, Stage::Loading) else {
            unreachable!("an admission stays at its dry run until that ends");
        };
        if !self.is_in_line(&admission) {
            return self.release(admission.worker);
        }
        let name = &admission.model;
        let checked = outcome
            .map_err(|cause| format!("{name} cannot load: {cause}"))
            .and_then(|usage| admission.margins.check(name, &planned, &usage));
        let stage = match checked {
            Ok(Some(measured)) => {
                self.ledger.correct(admission.worker, &measured);
                Some(Stage::Leasing(Box::new(measured)))
            }
            Ok(None) => {
                self.release(admission.worker);
                Some(Stage::Room(Search::default()))
            }
            Err(cause) => self.refuse(&admission, cause),
        };
        self.admission = stage.map(|stage| Admission { stage, ..admission });
    }

    fn lease_and_spawn(&mut self, admission: &Admission, planned: Box<Planned>) -> Option<Stage> {
        // The cap may have been lowered since room was found.
        let demand = planned.placement.pin;
        if let Err(cause) = self.check_floor(&admission.model, demand.min, &[]) {
            return self.refuse(admission, cause);
        }
        let model = self.models.get_mut(&admission.model)?;
        let pinning = model.config.pinning;
        let workers = model.workers.iter();
        let held: u64 = workers.map(|older| self.leases.may_lock(older.id)).sum();
        let limit = pinning.limit.map(|limit| limit.saturating_sub(held));
        if limit.is_some_and(|limit| limit < self.leases.whole_pages(demand.min)) {
            return Some(Stage::Leasing(planned));
        }
        self.leases.claim(admission.worker, Claim { demand, limit });
        let Some(lease) = self.leases.start(admission.worker) else {
            return Some(Stage::Leasing(planned));
        };
        let surveyed = model.surveyed.clone()?;
        let failure = model.failure.as_ref();
        let live = pinning.live_settings(lease);
        self.actions.push(Action::Spawn {
            worker: admission.worker,
            model: admission.model.clone(),
            load: Box::new(Load {
                spec: model.spec().clone(),
                placement: planned.placement.clone(),
                heat_dir: Some(self.config.state_dir.join("heat")),
                live,
            }),
            is_restart: failure.is_some_and(|failure| failure.kind != Setback::CannotLoad),
        });
        model.step = Step::Idle;
        model.workers.push(Worker {
            id: admission.worker,
            phase: Phase::Loading(0.0),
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
            holders: BTreeSet::new(),
            started: self.now,
            last_used: self.now,
            live,
            shrink_by: None,
        });
        Some(Stage::Loading)
    }

    fn refuse(&mut self, admission: &Admission, cause: String) -> Option<Stage> {
        self.release(admission.worker);
        let model = self.models.get_mut(&admission.model)?;
        model.fail(cause, model.stamp(), self.now, &mut self.actions);
        None
    }
}
