//! Callers: what they ask for, how long they wait, and what they hold.

use std::mem;
use std::path::PathBuf;

use berth_api::Origin;

use super::model::{Model, Step, Waiter};
use super::state::Settling;
use super::{Action, Ask, Core, Reply, Ticket};
use berth_api::Rejection;
use berth_config::{LoadMode, suggest};

impl Core {
    /// Gives the error, where that is known at once.
    pub(super) fn ask(&mut self, ticket: Ticket, ask: Ask) -> Result<(), Rejection> {
        if self.is_stopping() {
            return Err(Rejection::Stopping);
        }
        match ask {
            Ask::Answer { model } => self.enqueue(ticket, &model, false)?,
            Ask::Load { model, file } => {
                if let Some(file) = file {
                    self.adopt(&model, file)?;
                }
                self.enqueue(ticket, &model, true)?;
            }
            Ask::Unload { model } => self.unload(ticket, &model)?,
            Ask::Probe { remotes } => self.probes.want(remotes, Some(ticket)),
            Ask::Settle { models } => self.settling.push(Settling {
                ticket,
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

    fn enqueue(&mut self, ticket: Ticket, name: &str, is_operator: bool) -> Result<(), Rejection> {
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
        if !is_operator && model.config.load == LoadMode::Manual && !is_coming {
            return Err(Rejection::Unavailable(format!(
                "{name} is not loaded, and has load = \"manual\". Run `ctl load {name}`"
            )));
        }
        model.waiters.push(Waiter {
            ticket,
            since: self.now,
            is_operator,
        });
        if let Some(missing) = &mut model.missing {
            missing.retry_at = self.now;
        }
        Ok(())
    }

    /// Makes a model of a file that an operator has named by its path.
    pub(super) fn adopt(&mut self, name: &str, file: PathBuf) -> Result<(), Rejection> {
        match self.models.get(name) {
            None => {
                let model = Model::new(name, self.config.defaults_for(file), Origin::File);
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

    fn unload(&mut self, ticket: Ticket, name: &str) -> Result<(), Rejection> {
        let Some(model) = self.models.get_mut(name) else {
            return Err(self.unknown(name));
        };
        let rejection =
            Rejection::Unavailable(format!("{name} was unloaded before it could answer"));
        model.dismiss(&rejection, &mut self.actions);
        model.retire("an operator asked for it", &mut self.actions);
        model.failure = None;
        model.removed |= model.origin == Origin::File;
        model.unloaders.push(ticket);
        Ok(())
    }

    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.settling.retain(|settling| settling.ticket != ticket);
        for model in self.models.values_mut() {
            model.waiters.retain(|waiter| waiter.ticket != ticket);
            for worker in &mut model.workers {
                if worker.holders.remove(&ticket) {
                    worker.last_used = self.now;
                }
            }
        }
    }

    /// Hands ready models to those who wait for them, and ends waits for a missing device.
    pub(super) fn serve_waiters(&mut self) {
        for model in self.models.values_mut() {
            if let Some(worker) = model.workers.iter_mut().find(|worker| worker.is_ready()) {
                for Waiter { ticket, .. } in model.waiters.drain(..) {
                    worker.holders.insert(ticket);
                    self.actions
                        .push(Action::Reply(ticket, Ok(Reply::Granted(worker.id))));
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
                        .push(Action::Reply(waiter.ticket, Err(rejection)));
                }
            }
        }
    }
}

impl Model {
    /// Gives up on loading it, and tells those who wait.
    pub(super) fn dismiss(&mut self, rejection: &Rejection, actions: &mut Vec<Action>) {
        let waiters = mem::take(&mut self.waiters).into_iter();
        actions.extend(waiters.map(|waiter| Action::Reply(waiter.ticket, Err(rejection.clone()))));
        self.wanted = None;
        self.missing = None;
        self.leave_line();
    }

    pub(super) fn leave_line(&mut self) {
        if self.step != Step::Surveying {
            self.step = Step::Idle;
        }
    }
}
