//! Goes back to a model's earlier settings if its old worker has gone for a new one that fails.

use std::mem;

use berth_config::ModelConfig;

use crate::model::{Fallback, LoadReason, Model};

impl Model {
    /// False if there is nothing to go back to. Its callers wait on.
    pub(crate) fn fall_back(&mut self, cause: &str) -> bool {
        let is_stranded =
            self.load_reason == Some(LoadReason::Replacement) && self.serving().is_none();
        let earlier = self
            .last_ready
            .as_ref()
            .filter(|(setup, _)| is_stranded && *setup != self.config.setup);
        let Some((setup, defaults)) = earlier.cloned() else {
            return false;
        };
        tracing::warn!(
            model = self.name,
            "{} goes back to its earlier settings",
            self.name
        );
        let mut config = ModelConfig {
            setup,
            ..self.config.clone()
        };
        if config.setup.path() != self.config.setup.path() {
            config.defaults = defaults;
        }
        let wanted = self.switch_to(config);
        self.fallback = Some(Fallback {
            wanted,
            cause: cause.into(),
        });
        true
    }

    /// Its next load is tried as the config says. Gives why that has failed before.
    pub(crate) fn end_fallback(&mut self) -> Option<String> {
        let Fallback { wanted, cause } = self.fallback.take()?;
        self.switch_to(wanted);
        Some(cause)
    }

    fn switch_to(&mut self, config: ModelConfig) -> ModelConfig {
        (self.surveyed, self.failure) = (None, None);
        self.leave_queue();
        mem::replace(&mut self.config, config)
    }
}
