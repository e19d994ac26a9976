//! The first step of a load. It takes nothing from other models, so a bad file costs them nothing.

use std::time::Instant;

use berth_api::Origin;

use super::model::{Model, Step};
use super::{Action, Core, Denial, FileStamp, Finding, Subject, WorkerId};

impl Core {
    pub(super) fn start_surveys(&mut self) {
        for (name, model) in &mut self.models {
            if !model.is_needed() {
                model.leave_line();
                continue;
            }
            let backing_off = model.backing_off(self.now);
            // A caller gets a look at the files even during back-off, as they may have been mended.
            let pauses = (backing_off.is_some() && model.waiters.is_empty())
                || model
                    .missing
                    .as_ref()
                    .is_some_and(|missing| self.now < missing.retry_at);
            if model.step == Step::Idle && model.worker.is_none() && !pauses {
                let unless = backing_off.map_or(model.stamp(), |failure| failure.stamp);
                self.actions.push(Action::Survey {
                    model: name.clone(),
                    subject: model.subject(),
                    unless,
                });
                model.step = Step::Surveying;
            }
        }
    }

    pub(super) fn surveyed(&mut self, name: &str, subject: &Subject, finding: Finding) {
        let Some(model) = self
            .models
            .get_mut(name)
            .filter(|model| model.step == Step::Surveying)
        else {
            return;
        };
        model.step = Step::Idle;
        if model.subject() != *subject || !model.is_needed() {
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
                    let denial = Denial::Failed(format!(
                        "{}\nIt is tried again in {seconds} s, or by `ctl load`.",
                        failure.cause
                    ));
                    let wanted = model.wanted;
                    model.dismiss(&denial, &mut self.actions);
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
}

impl Model {
    /// Its load has failed.
    pub(super) fn fail(
        &mut self,
        cause: String,
        stamp: Option<FileStamp>,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        tracing::warn!("{cause}");
        self.dismiss(&Denial::Failed(cause.clone()), actions);
        self.record_failure(cause, stamp, now);
        // A mistyped path should not stay in the list.
        self.removed |= self.origin == Origin::File;
    }
}
