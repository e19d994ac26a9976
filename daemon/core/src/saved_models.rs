//! Keeps the list of loaded models, which are loaded again when the daemon restarts.

use berth_api::ModelOrigin;

use crate::model::{LoadReason, Model};
use crate::{Action, Core, SavedModel};

impl Core {
    /// Call it once the store has been read.
    pub(crate) fn restore(&mut self, models: Vec<SavedModel>) {
        for (turn, SavedModel { name, file }) in models.iter().enumerate() {
            let adopted = file.clone().map_or(Ok(()), |file| self.adopt(name, file));
            match adopted.ok().and(self.models.get_mut(name)) {
                Some(model) => model.load_reason = Some(LoadReason::Restore { turn }),
                None => tracing::warn!(model = name, "{name} was loaded, and is no longer known"),
            }
        }
        self.saved = models;
    }

    /// Has the list stored whenever it changes. A first load counts only once it has succeeded.
    pub(crate) fn save_loaded_models(&mut self) {
        if self.is_stopping() {
            return;
        }
        let is_kept = |model: &&Model| {
            let was_listed = self.saved.iter().any(|it| it.name == model.name);
            model.serving().is_some()
                || (was_listed
                    && matches!(
                        model.load_reason,
                        Some(LoadReason::Replacement | LoadReason::Restore { .. })
                    ))
        };
        let kept = self.models.values().filter(is_kept);
        let mut kept: Vec<_> = kept
            .map(|model| SavedModel {
                name: model.name.clone(),
                file: (model.origin == ModelOrigin::File)
                    .then(|| model.config.setup.path().to_owned()),
            })
            .collect();
        let place = |model: &SavedModel| self.saved.iter().position(|other| other == model);
        kept.sort_by_key(|model| place(model).unwrap_or(usize::MAX));
        if kept != self.saved {
            self.saved = kept.clone();
            // It goes before the replies that tell of the change.
            self.actions.insert(0, Action::Save(kept));
        }
    }
}
