//! The other names that a model answers to.

use super::Core;

impl Core {
    /// Each alias, with the name of its model. A model's own name hides an alias.
    pub fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let all = self.config.aliases.iter();
        all.filter(|(alias, _)| self.models.get(*alias).is_none_or(|model| model.removed))
    }

    /// A name that is no alias stays as it is.
    pub fn real_name(&self, name: String) -> String {
        let found = self.aliases().find(|(alias, _)| **alias == name);
        found.map_or(name, |(_, model)| model.clone())
    }
}
