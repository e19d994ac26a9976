//! Takes callers' requests, and queues each caller until its model has a ready worker.

use std::mem;
use std::path::PathBuf;

use berth_api::{ModelOrigin, Rejection};
use berth_config::{LoadTrigger, suggest};

use crate::model::{LoadState, Model, Waiter};
use crate::state::PendingReload;
use crate::{Action, CallerId, Core, CoreReply, CoreRequest};

impl Core {
    /// Gives the error, where that is known at once.
    pub(crate) fn ask(&mut self, caller: CallerId, request: CoreRequest) -> Result<(), Rejection> {
        if self.is_stopping() {
            return Err(Rejection::Stopping);
        }
        match request {
            CoreRequest::Answer(model) => self.enqueue(caller, &model, false)?,
            CoreRequest::Load { model, file } => {
                if let Some(file) = file {
                    self.adopt(&model, file)?;
                }
                self.enqueue(caller, &model, true)?;
            }
            CoreRequest::Unload(model) => self.unload(caller, &model)?,
            CoreRequest::Probe(remotes) => self.probes.request_for(caller, remotes),
            CoreRequest::AwaitReload(models) => self.pending_reloads.push(PendingReload {
                caller,
                pending: models,
                outcomes: Vec::new(),
            }),
        }
        Ok(())
    }

    pub fn unknown(&self, name: &str) -> Rejection {
        let known: Vec<_> = self.known_models().map(|(name, _)| name).collect();
        let hint = match known.len() {
            0 => "Fetch one with `ctl pull`, or add one to the config".into(),
            _ => suggest(name, &known),
        };
        // A client may send anything as a name.
        Rejection::Unknown {
            name: name.chars().take(200).collect(),
            hint,
        }
    }

    fn enqueue(
        &mut self,
        caller: CallerId,
        name: &str,
        is_operator: bool,
    ) -> Result<(), Rejection> {
        let Some(model) = self.models.get_mut(name).filter(|model| !model.removed) else {
            return Err(self.unknown(name));
        };
        let limit = self.config.limits.queue;
        if !is_operator && model.waiters.len() + model.active() >= limit {
            return Err(Rejection::QueueFull {
                model: name.into(),
                limit,
            });
        }
        let is_coming = model.is_loaded() || model.is_needed();
        if !is_operator && model.config.load == LoadTrigger::Manual && !is_coming {
            return Err(Rejection::Unavailable(format!(
                "{name} is not loaded, and has load = \"manual\". Run `ctl load {name}`"
            )));
        }
        model.waiters.push(Waiter {
            caller,
            since: self.now,
            is_operator,
        });
        if let Some(missing) = &mut model.missing {
            missing.retry_at = self.now;
        }
        Ok(())
    }

    /// Makes a model of a file that an operator has named by its path.
    pub(crate) fn adopt(&mut self, name: &str, file: PathBuf) -> Result<(), Rejection> {
        match self.models.get(name) {
            None => {
                let model = Model::new(name, self.config.defaults_for(file), ModelOrigin::File);
                self.models.insert(name.into(), model);
                Ok(())
            }
            Some(model) if model.removed => Err(Rejection::Unavailable(format!(
                "an earlier {name} is still unloading. Try again when it is done"
            ))),
            Some(model) if model.config.setup.path() == file => Ok(()),
            Some(model) => Err(Rejection::Failed(format!(
                "{} would be named {name}, which is the name of {}. Give it another name in the config",
                file.display(),
                model.config.setup.path().display(),
            ))),
        }
    }

    fn unload(&mut self, caller: CallerId, name: &str) -> Result<(), Rejection> {
        let Some(model) = self.models.get_mut(name) else {
            return Err(self.unknown(name));
        };
        let rejection =
            Rejection::Unavailable(format!("{name} was unloaded before it could answer"));
        model.abandon_load(&rejection, &mut self.actions);
        model.retire("an operator asked for it", &mut self.actions);
        model.failure = None;
        model.removed |= model.origin == ModelOrigin::File;
        model.unloaders.push(caller);
        Ok(())
    }

    pub(crate) fn leave(&mut self, caller: CallerId) {
        self.pending_reloads
            .retain(|reload| reload.caller != caller);
        for model in self.models.values_mut() {
            model.waiters.retain(|waiter| waiter.caller != caller);
            for worker in &mut model.workers {
                if worker.callers.remove(&caller) {
                    worker.last_used = self.now;
                }
            }
        }
    }

    /// Hands ready models to those who wait for them, and ends waits for a missing device.
    pub(crate) fn serve_waiters(&mut self) {
        for model in self.models.values_mut() {
            if let Some(worker) = model.workers.iter_mut().find(|worker| worker.is_ready()) {
                for Waiter { caller, .. } in model.waiters.drain(..) {
                    worker.callers.insert(caller);
                    self.actions
                        .push(Action::Reply(caller, Ok(CoreReply::Granted(worker.id))));
                }
            } else if let Some(missing) = &model.missing {
                // The model waits on, but its callers are told why nothing happens.
                let is_overdue =
                    |waiter: &mut Waiter| self.now >= waiter.since + self.config.limits.wait;
                for waiter in model.waiters.extract_if(.., is_overdue) {
                    let rejection = Rejection::Unavailable(format!(
                        "{}. It loads when the device appears",
                        missing.reason
                    ));
                    self.actions
                        .push(Action::Reply(waiter.caller, Err(rejection)));
                }
            }
        }
    }
}

impl Model {
    /// Gives up on loading it, and tells those who wait.
    pub(crate) fn abandon_load(&mut self, rejection: &Rejection, actions: &mut Vec<Action>) {
        let waiters = mem::take(&mut self.waiters).into_iter();
        actions.extend(waiters.map(|waiter| Action::Reply(waiter.caller, Err(rejection.clone()))));
        self.load_reason = None;
        self.missing = None;
        self.leave_queue();
    }

    pub(crate) fn leave_queue(&mut self) {
        if !self.is_surveying() {
            self.load_state = LoadState::Idle;
        }
    }
}
