//! Keeps the set of models in step with the config and the store, and resolves aliases.

use std::collections::BTreeMap;
use std::mem;

use berth_api::{ModelOrigin, Rejection, size_text};
use berth_config::{Config, LoadTrigger, ModelConfig};

use crate::model::{LoadReason, Model, Worker};
use crate::workers::REPLACED;
use crate::{Action, Core, WorkerId};

/// A model whose setup a new config would change, and that is loaded or is getting a new worker.
pub struct AffectedModel {
    pub name: String,
    pub next: ModelConfig,
    /// Its workers that are ready or loading.
    pub running: Vec<Worker>,
}

#[derive(Debug, Default)]
pub struct Reconfigured {
    /// A sentence for each.
    pub changes: Vec<String>,
    /// The models that are still on their way to the config, for [`crate::CoreRequest::AwaitReload`].
    pub pending_models: Vec<String>,
}

impl Core {
    pub fn affected_by(&self, config: &Config) -> Vec<AffectedModel> {
        let affected = |(name, (next, _)): (String, (ModelConfig, ModelOrigin))| {
            let model = self
                .models
                .get(&name)
                .filter(|model| model.config.setup != next.setup)?;
            (model.is_loaded() || model.is_between_workers()).then(|| AffectedModel {
                name,
                next,
                running: model.staying().cloned().collect(),
            })
        };
        self.catalogue(config)
            .into_iter()
            .filter_map(affected)
            .collect()
    }

    /// Puts a config in force, or changes nothing. The workers in `unaffected` stay even where their
    /// setup changes, as their plan does not. The actions that follow come with the next event.
    pub fn reconfigure(
        &mut self,
        config: Config,
        unaffected: &[WorkerId],
    ) -> Result<Reconfigured, Rejection> {
        if self.is_stopping() {
            return Err(Rejection::Stopping);
        }
        self.check_minimums(&config).map_err(Rejection::Failed)?;
        let cap = self.host.pin_cap(config.pin_cap);
        let devices_changed = config.hardware.devices != self.config.hardware.devices;
        if devices_changed {
            self.probes.request(config.hardware.remotes());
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
        self.probe_again();
        // Whatever kept a model from loading may have been mended.
        for model in self.models.values_mut() {
            model.fallback = None;
            if let Some(missing) = &mut model.missing {
                missing.retry_at = self.now;
            }
            if let Some(failure) = &mut model.failure {
                failure.retry_at = self.now;
                if model.serves_old_settings() {
                    model.load_reason = Some(LoadReason::Replacement);
                } else if model.config.load == LoadTrigger::AtStart && !model.is_loaded() {
                    model.load_reason.get_or_insert(LoadReason::FirstLoad);
                }
            }
        }
        let general = general
            .into_iter()
            .filter_map(|(changed, sentence)| changed.then_some((None, sentence)));
        let of_models = self.update_catalogue(unaffected).into_iter();
        let of_models = of_models.map(|(name, change)| {
            let sentence = format!("{name} {change}.");
            (Some(name), sentence)
        });
        let logged = general.chain(of_models).map(|(model, sentence)| {
            tracing::info!(model, "{sentence}");
            sentence
        });
        Ok(Reconfigured {
            changes: logged.collect(),
            pending_models: self.pending_models(),
        })
    }

    /// The models that there would be under `config`. Its own hide others of the same name.
    pub(crate) fn catalogue(
        &self,
        config: &Config,
    ) -> BTreeMap<String, (ModelConfig, ModelOrigin)> {
        let files = self
            .known_models()
            .filter(|(_, model)| model.origin == ModelOrigin::File);
        let files = files.map(|(name, model)| (name, model.config.setup.path(), ModelOrigin::File));
        let pulled = self
            .pulled
            .iter()
            .map(|(name, path)| (name, path.as_path(), ModelOrigin::Pulled));
        let plain = files.chain(pulled).map(|(name, path, origin)| {
            let model = match origin {
                ModelOrigin::Pulled => config.for_pulled(name, path.to_owned()),
                _ => config.defaults_for(path.to_owned()),
            };
            (name.clone(), (model, origin))
        });
        let configured = config
            .models
            .iter()
            .map(|(name, model)| (name.clone(), (model.clone(), ModelOrigin::Configured)));
        plain.chain(configured).collect()
    }

    /// Gives each model that has changed, with words that follow its name.
    pub(crate) fn update_catalogue(
        &mut self,
        unaffected: &[WorkerId],
    ) -> Vec<(String, &'static str)> {
        let mut changes = Vec::new();
        if self.is_stopping() {
            return changes;
        }
        let catalogue = self.catalogue(&self.config);
        for (name, model) in &mut self.models {
            if !model.removed && !catalogue.contains_key(name) {
                model.removed = true;
                model.abandon_load(
                    &Rejection::Unavailable(format!("{name} was removed")),
                    &mut self.actions,
                );
                model.retire("it was removed", &mut self.actions);
                changes.push((name.clone(), "is removed"));
            }
        }
        for (name, (config, origin)) in catalogue {
            let change = match self.models.get_mut(&name) {
                Some(model) => model.update(config, origin, unaffected, &mut self.actions),
                None => {
                    self.models
                        .insert(name.clone(), Model::new(&name, config, origin));
                    Some("is added")
                }
            };
            changes.extend(change.map(|change| (name, change)));
        }
        changes
    }

    /// Each alias, with the name of its model. A model's own name hides an alias, and one that has
    /// yet to be pulled has none.
    pub fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let all = self.config.aliases.iter();
        all.filter(|(alias, model)| {
            self.model_config(alias).is_none() && self.model_config(model).is_some()
        })
    }

    /// A name that is no alias stays as it is.
    pub fn real_name(&self, name: String) -> String {
        let found = self.aliases().find(|(alias, _)| **alias == name);
        found.map_or(name, |(_, model)| model.clone())
    }

    pub(crate) fn known_models(&self) -> impl Iterator<Item = (&String, &Model)> {
        self.models.iter().filter(|(_, model)| !model.removed)
    }

    pub(crate) fn forget_unloaded(&mut self) {
        for model in self
            .models
            .values_mut()
            .filter(|it| it.workers.is_empty() && !it.is_needed())
        {
            model.end_fallback();
            model.last_ready = None;
        }
        self.models
            .retain(|_, model| !model.removed || !model.workers.is_empty());
    }
}

impl Model {
    /// Says what has changed, in words that follow its name.
    fn update(
        &mut self,
        config: ModelConfig,
        origin: ModelOrigin,
        unaffected: &[WorkerId],
        actions: &mut Vec<Action>,
    ) -> Option<&'static str> {
        self.fallback.take_if(|fallback| fallback.wanted != config);
        if self.fallback.is_some() {
            return None;
        }
        let was_removed = mem::take(&mut self.removed);
        let before = mem::replace(&mut self.config, config);
        self.origin = origin;
        for worker in &mut self.workers {
            if worker.setup.path() == self.config.setup.path() {
                worker.defaults = self.config.defaults.clone();
            }
        }
        let newly_at_start = was_removed || before.load != LoadTrigger::AtStart;
        if self.config.load == LoadTrigger::AtStart && newly_at_start && !self.is_loaded() {
            self.load_reason.get_or_insert(LoadReason::FirstLoad);
        }

        if before.setup != self.config.setup {
            let was_loaded = self.is_loaded() || self.is_between_workers();
            self.leave_queue();
            self.failure = None;
            self.missing = None;
            if before.setup.spec != self.config.setup.spec {
                self.surveyed = None;
            }
            if was_loaded && self.replace_workers(unaffected, actions) {
                return Some("gets a new worker");
            }
        }
        // A change to the machine is reported once, and not for each model.
        let mut own = before;
        own.setup.hardware = self.config.setup.hardware.clone();
        let change = (own != self.config).then_some("has new settings");
        was_removed.then_some("is added").or(change)
    }

    /// Whether it takes another worker to get to the settings in force. One that is ready goes on
    /// until its successor is.
    fn replace_workers(&mut self, unaffected: &[WorkerId], actions: &mut Vec<Action>) -> bool {
        let mut has_one = false;
        for worker in self.workers.iter_mut().filter(|it| !it.is_leaving()) {
            if unaffected.contains(&worker.id) {
                worker.setup = self.config.setup.clone();
            }
            if !has_one && worker.setup == self.config.setup {
                has_one = true;
            } else if worker.is_loading() {
                worker.retire(REPLACED, actions);
            }
        }
        if !has_one {
            self.load_reason = Some(LoadReason::Replacement);
        } else if self.serving().is_some() && !self.serves_old_settings() {
            self.load_reason = None;
        }
        !has_one
    }
}
