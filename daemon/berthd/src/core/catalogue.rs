//! Which models there are, as the config and the store change.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use berth_api::{Origin, size_text};
use berth_plan::{Placement, Survey};

use super::model::{Model, Phase};
use super::{Action, Core, Denial, WorkerId};
use crate::config::{Config, LoadMode, ModelConfig};

/// A model whose setup a new config would change, and that is loaded or is getting a new worker.
pub struct Loaded {
    pub name: String,
    pub next: ModelConfig,
    /// `None` where it is getting a new worker already.
    pub running: Option<Running>,
}

pub struct Running {
    pub worker: WorkerId,
    pub config: ModelConfig,
    pub survey: Arc<Survey>,
    pub placement: Placement,
}

impl Core {
    pub fn affected_by(&self, config: &Config) -> Vec<Loaded> {
        let affected = |(name, (next, _)): (String, (ModelConfig, Origin))| {
            let model = self
                .models
                .get(&name)
                .filter(|model| model.config.setup != next.setup)?;
            let worker = model
                .worker
                .as_ref()
                .filter(|worker| worker.phase == Phase::Ready);
            let running = worker
                .zip(model.surveyed.as_ref())
                .map(|(worker, surveyed)| Running {
                    worker: worker.id,
                    config: model.config.clone(),
                    survey: surveyed.survey.clone(),
                    placement: worker.planned.placement.clone(),
                });
            (running.is_some() || model.replacing).then_some(Loaded {
                name,
                next,
                running,
            })
        };
        self.catalogue(config)
            .into_iter()
            .filter_map(affected)
            .collect()
    }

    /// Puts a config in force, or changes nothing. Gives a sentence for each change.
    pub(super) fn reconfigure(
        &mut self,
        config: Config,
        unaffected: &[WorkerId],
    ) -> Result<Vec<String>, Denial> {
        self.check_floors(&config).map_err(Denial::Failed)?;
        let cap = self.host.pin_cap(config.pin_cap);
        let devices_changed = config.hardware.devices != self.config.hardware.devices;
        if devices_changed {
            self.probes.want(config.hardware.remotes(), None);
        }
        let general = [
            (
                cap != self.leases.cap(),
                format!("The pin cap is now {}.", size_text(cap)),
            ),
            (
                config.hardware.host_budget != self.config.hardware.host_budget,
                "The host's budget has changed.".into(),
            ),
            (devices_changed, "The devices have changed.".into()),
            (
                config.limits != self.config.limits,
                "The limits have changed.".into(),
            ),
            (
                config.aliases != self.config.aliases,
                "The aliases have changed.".into(),
            ),
            (
                config.listen != self.config.listen,
                match &config.listen {
                    Some(listen) => format!(
                        "Clients with a current key are served on {}.",
                        listen.address
                    ),
                    None => "No port is open any more.".into(),
                },
            ),
        ];
        self.config = config;
        self.config_error = None;
        self.leases.set_cap(cap);
        self.ledger.forget_lost();
        if let Some(admission) = &mut self.admission {
            admission.probe_again();
        }
        // Whatever kept a model from loading may have been mended.
        for model in self.models.values_mut() {
            if let Some(missing) = &mut model.missing {
                missing.retry_at = self.now;
            }
            if let Some(failure) = &mut model.failure {
                failure.retry_at = self.now;
                model.wanted |= model.config.load == LoadMode::AtStart && model.worker.is_none();
            }
        }
        let general = general
            .into_iter()
            .filter_map(|(changed, sentence)| changed.then_some(sentence));
        Ok(general.chain(self.update_catalogue(unaffected)).collect())
    }

    /// The models that there would be under `config`. Its own hide others of the same name.
    pub(super) fn catalogue(&self, config: &Config) -> BTreeMap<String, (ModelConfig, Origin)> {
        let files = self
            .known_models()
            .filter(|(_, model)| model.origin == Origin::File);
        let files = files.map(|(name, model)| (name, &model.config.setup.path, Origin::File));
        let pulled = self
            .pulled
            .iter()
            .map(|(name, path)| (name, path, Origin::Pulled));
        let plain = files.chain(pulled).map(|(name, path, origin)| {
            (name.clone(), (config.defaults_for(path.clone()), origin))
        });
        let configured = config
            .models
            .iter()
            .map(|(name, model)| (name.clone(), (model.clone(), Origin::Configured)));
        plain.chain(configured).collect()
    }

    pub(super) fn update_catalogue(&mut self, unaffected: &[WorkerId]) -> Vec<String> {
        let mut changes = Vec::new();
        if self.is_stopping() {
            return changes;
        }
        let catalogue = self.catalogue(&self.config);
        for (name, model) in &mut self.models {
            if !model.removed && !catalogue.contains_key(name) {
                model.removed = true;
                model.dismiss(
                    &Denial::Unavailable(format!("{name} was removed")),
                    &mut self.actions,
                );
                model.retire("it was removed", &mut self.actions);
                changes.push(format!("{name} is removed."));
            }
        }
        for (name, (config, origin)) in catalogue {
            let change = match self.models.get_mut(&name) {
                Some(model) => model.update(config, origin, unaffected, &mut self.actions),
                None => {
                    self.models.insert(name.clone(), Model::new(config, origin));
                    Some("is added")
                }
            };
            changes.extend(change.map(|change| format!("{name} {change}.")));
        }
        changes
    }

    pub(super) fn known_models(&self) -> impl Iterator<Item = (&String, &Model)> {
        self.models.iter().filter(|(_, model)| !model.removed)
    }

    pub(super) fn forget_removed(&mut self) {
        self.models
            .retain(|_, model| !model.removed || model.worker.is_some());
    }
}

impl Model {
    /// Says what has changed, in words that follow its name.
    fn update(
        &mut self,
        config: ModelConfig,
        origin: Origin,
        unaffected: &[WorkerId],
        actions: &mut Vec<Action>,
    ) -> Option<&'static str> {
        let (subject, was_removed) = (self.subject(), mem::take(&mut self.removed));
        let before = mem::replace(&mut self.config, config);
        self.origin = origin;
        let newly_at_start = was_removed || before.load != LoadMode::AtStart;
        self.wanted |= self.config.load == LoadMode::AtStart && newly_at_start && !self.is_loaded();

        if before.setup != self.config.setup {
            self.leave_line();
            self.failure = None;
            self.missing = None;
            if subject != self.subject() {
                self.surveyed = None;
            }
            if self.is_loaded()
                && self
                    .worker
                    .as_ref()
                    .is_some_and(|worker| !unaffected.contains(&worker.id))
            {
                self.retire("its settings have changed", actions);
                (self.wanted, self.replacing) = (true, true);
                return Some("gets a new worker once its requests are done");
            }
        }
        // A change to the machine is reported once, and not for each model.
        let mut own = before;
        own.setup.hardware = self.config.setup.hardware.clone();
        let change = (own != self.config).then_some("has new settings");
        was_removed.then_some("is added").or(change)
    }
}
