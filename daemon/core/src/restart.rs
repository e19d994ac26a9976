//! Which models are to come back when the daemon starts again.

use berth_api::Origin;

use super::model::{Model, Want};
use super::{Action, Core, Remembered};

impl Core {
    /// Call it once the store has been read.
    pub(super) fn restore(&mut self, models: Vec<Remembered>) {
        for (turn, Remembered { name, file }) in models.iter().enumerate() {
            let adopted = file.clone().map_or(Ok(()), |file| self.adopt(name, file));
            match adopted.ok().and(self.models.get_mut(name)) {
                Some(model) => model.wanted = Some(Want::Return { turn }),
                None => tracing::warn!(model = name, "{name} was loaded, and is no longer known"),
            }
        }
        self.remembered = models;
    }

    /// Has the list stored whenever it changes. A first load counts only once it has succeeded.
    pub(super) fn remember(&mut self) {
        if self.is_stopping() {
            return;
        }
        let is_kept = |model: &&Model| {
            let was_listed = self.remembered.iter().any(|it| it.name == model.name);
            model.serving().is_some()
                || (was_listed
                    && matches!(model.wanted, Some(Want::Replacement | Want::Return { .. })))
        };
        let kept = self.models.values().filter(is_kept);
        let mut kept: Vec<_> = kept
            .map(|model| Remembered {
                name: model.name.clone(),
                file: (model.origin == Origin::File).then(|| model.config.setup.path().to_owned()),
            })
            .collect();
        let place = |model: &Remembered| self.remembered.iter().position(|other| other == model);
        kept.sort_by_key(|model| place(model).unwrap_or(usize::MAX));
        if kept != self.remembered {
            self.remembered = kept.clone();
            // It goes before the replies that tell of the change.
            self.actions.insert(0, Action::Remember(kept));
        }
    }
}
