//! The first step of a load. It takes nothing from other models, so a bad file costs them nothing.

use super::model::Setback;
use super::model::{Model, Step, Want};
use super::{Action, Core, FileStamp, Finding, TokenizerCheck, WorkerId};
use berth_api::Rejection;
use berth_protocol::ModelSpec;

impl Core {
    pub(super) fn start_surveys(&mut self) {
        let (now, wait) = (self.now, self.config.limits.wait);
        let is_due = |model: &Model| {
            // Callers sit out a short back-off after a death. Otherwise they get a look at the
            // files, which may have been mended, and then their answer.
            let backs_off = model.backing_off(now).is_some_and(|failure| {
                model.waiters.is_empty()
                    || (failure.kind != Setback::CannotLoad && failure.retry_at <= now + wait)
            });
            let missing = model.missing.as_ref();
            model.lacks_worker() && !backs_off && missing.is_none_or(|it| now >= it.retry_at)
        };
        // Models that lay side by side may do so again only if they come in the same order.
        let turn = |model: &Model| match model.wanted {
            Some(Want::Return { turn }) if model.waiters.is_empty() => Some(turn),
            _ => None,
        };
        let not_in_line = |model: &&Model| !matches!(model.step, Step::InLine(_)) && is_due(model);
        let models = self.models.values();
        let first = models.filter(not_in_line).filter_map(turn).min();

        for (name, model) in &mut self.models {
            if !model.is_needed() {
                model.leave_line();
            } else if model.step == Step::Idle
                && is_due(model)
                && turn(model).is_none_or(|turn| Some(turn) == first)
            {
                let backing_off = model.backing_off(now);
                self.actions.push(Action::Survey {
                    model: name.clone(),
                    spec: model.spec().clone(),
                    unless: backing_off.map_or(model.stamp(), |failure| failure.stamp),
                });
                model.step = Step::Surveying;
                // Only a new survey takes long, and a load before it would outdate the probe.
                if model.surveyed.is_none() && model.failure.is_none() && self.admission.is_none() {
                    self.probes.want_ahead(name, model.config.setup.remotes());
                } else {
                    self.probes.forget_ahead();
                }
            }
        }
    }

    pub(super) fn surveyed(&mut self, name: &str, spec: &ModelSpec, finding: Finding) {
        let Some(model) = self
            .models
            .get_mut(name)
            .filter(|model| model.step == Step::Surveying)
        else {
            return;
        };
        model.step = Step::Idle;
        if model.spec() != spec || !model.lacks_worker() {
            return;
        }
        match finding {
            Finding::Failed { cause, stamp } => {
                model.surveyed = None;
                return model.fail(
                    format!("{name} cannot load: {cause}"),
                    stamp,
                    self.now,
                    &mut self.actions,
                );
            }
            Finding::Surveyed(surveyed) => model.surveyed = Some(surveyed),
            Finding::Unchanged => {
                if let Some(failure) = model.backing_off(self.now) {
                    let seconds = (failure.retry_at - self.now).as_secs() + 1;
                    let rejection = Rejection::Failed(format!(
                        "{}\nIt is tried again in {seconds} s, or by `ctl load`.",
                        failure.cause
                    ));
                    let wanted = model.wanted;
                    model.dismiss(&rejection, &mut self.actions);
                    model.wanted = wanted;
                    return;
                }
            }
        }
        if model.surveyed.is_some() {
            self.next_worker += 1;
            model.step = Step::InLine(WorkerId(self.next_worker));
        }
    }

    pub(super) fn tokenizer_checked(
        &mut self,
        name: &str,
        stamp: FileStamp,
        outcome: Result<(), String>,
    ) {
        let Some(model) = self.models.get_mut(name) else {
            return;
        };
        let Some(surveyed) = model.surveyed.as_mut().filter(|it| it.stamp == stamp) else {
            return;
        };
        match outcome {
            Ok(()) => surveyed.tokenizer = TokenizerCheck::Passed,
            Err(cause) if matches!(model.step, Step::InLine(_)) => {
                model.surveyed = None;
                let cause = format!("{name} cannot load: {cause}");
                model.fail(cause, Some(stamp), self.now, &mut self.actions);
            }
            // The load was called off. The next one finds the fault for itself.
            Err(_) => surveyed.tokenizer = TokenizerCheck::Due,
        }
    }
}
