//! Starts a load with a survey of its files. That evicts nothing, so a bad file costs others nothing.

use berth_api::Rejection;

use crate::model::{FailureKind, LoadReason, LoadState, Model};
use crate::{Action, Core, FileStamp, NamedSpec, SurveyOutcome, TokenizerCheck, WorkerId};

impl Core {
    pub(crate) fn start_surveys(&mut self) {
        let (now, wait) = (self.now, self.config.limits.wait);
        let is_due = |model: &Model| {
            // Callers sit out a short back-off after a death. Otherwise they get a look at the
            // files, which may have been mended, and then their answer.
            let backs_off = model.backing_off(now).is_some_and(|failure| {
                model.waiters.is_empty()
                    || (failure.kind != FailureKind::CannotLoad && failure.retry_at <= now + wait)
            });
            let missing = model.missing.as_ref();
            model.lacks_worker() && !backs_off && missing.is_none_or(|it| now >= it.retry_at)
        };
        // Models that lay side by side may do so again only if they come in the same order.
        let turn = |model: &Model| match model.load_reason {
            Some(LoadReason::Restore { turn }) if model.waiters.is_empty() => Some(turn),
            _ => None,
        };
        let not_queued = |model: &&Model| match model.load_state {
            LoadState::Idle => is_due(model),
            LoadState::Surveying(until) => is_due(model) && now < until,
            LoadState::Queued(_) => false,
        };
        let models = self.models.values();
        let first = models.filter(not_queued).filter_map(turn).min();

        for (name, model) in &mut self.models {
            if !model.is_needed() {
                model.leave_queue();
            } else if model.load_state == LoadState::Idle
                && is_due(model)
                && turn(model).is_none_or(|turn| Some(turn) == first)
            {
                let unless = model.backing_off(now).map_or(model.stamp(), |it| it.stamp);
                self.actions
                    .push(Action::Survey(model.named_spec(), unless));
                model.load_state = LoadState::Surveying(now + wait);
                // Only a new survey takes long, and a load before it would outdate the probe.
                if model.surveyed.is_none() && model.failure.is_none() && self.admissions.is_empty()
                {
                    self.probes
                        .request_ahead(name, model.config.setup.remotes());
                } else {
                    self.probes.forget_ahead();
                }
            }
        }
    }

    pub(crate) fn surveyed(&mut self, NamedSpec { name, spec }: NamedSpec, outcome: SurveyOutcome) {
        let Some(model) = self
            .models
            .get_mut(&name)
            .filter(|model| model.is_surveying())
        else {
            return;
        };
        model.load_state = LoadState::Idle;
        if model.config.setup.spec != spec || !model.lacks_worker() {
            return;
        }
        match outcome {
            SurveyOutcome::Failed { cause, stamp } => {
                model.surveyed = None;
                let cause = format!("{name} cannot load: {cause}");
                return model.fail(cause, stamp, self.now, &mut self.actions);
            }
            SurveyOutcome::Surveyed(surveyed) => model.surveyed = Some(surveyed),
            SurveyOutcome::Unchanged => {
                if let Some(failure) = model.backing_off(self.now) {
                    let seconds = (failure.retry_at - self.now).as_secs() + 1;
                    let rejection = Rejection::Failed(format!(
                        "{}\nIt is tried again in {seconds} s, or by `ctl load`.",
                        failure.cause
                    ));
                    let load_reason = model.load_reason;
                    model.abandon_load(&rejection, &mut self.actions);
                    model.load_reason = load_reason;
                    return;
                }
            }
        }
        if model.surveyed.is_some() {
            self.next_worker += 1;
            model.load_state = LoadState::Queued(WorkerId(self.next_worker));
        }
    }

    pub(crate) fn tokenizer_checked(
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
            Err(cause) if matches!(model.load_state, LoadState::Queued(_)) => {
                model.surveyed = None;
                let cause = format!("{name} cannot load: {cause}");
                model.fail(cause, Some(stamp), self.now, &mut self.actions);
            }
            // The load was called off. The next one finds the fault for itself.
            Err(_) => surveyed.tokenizer = TokenizerCheck::Due,
        }
    }
}
