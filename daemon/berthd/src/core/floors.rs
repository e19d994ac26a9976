//! The pinned memory that models cannot do without.

use berth_api::size_text;

use super::{Core, WorkerId};
use crate::config::Config;

impl Core {
    /// Those of the running workers, but for the ones that are `gone`.
    pub(super) fn floors(&self, gone: &[WorkerId]) -> u64 {
        let staying = self.workers().filter(|worker| !gone.contains(&worker.id));
        staying.map(|worker| self.leases.floor(worker.id)).sum()
    }

    /// Whether a model that is about to load can have this floor beside the others'.
    pub(super) fn check_floor(&self, name: &str, floor: u64, of_others: u64) -> Result<(), String> {
        let of_cap = self.leases.cap().saturating_sub(of_others);
        fits(
            name,
            self.leases.whole_pages(floor),
            of_cap,
            self.models[name].config.pinning.limit,
        )
    }

    /// Whether the loaded models that `config` keeps would still have theirs.
    pub(super) fn check_floors(&self, config: &Config) -> Result<(), String> {
        let mut of_cap = self.host.pin_cap(config.pin_cap);
        for (name, (next, _)) in self.catalogue(config) {
            let worker = self
                .models
                .get(&name)
                .and_then(|model| model.worker.as_ref());
            let floor = worker
                .filter(|worker| !worker.is_leaving())
                .map_or(0, |worker| self.leases.floor(worker.id));
            fits(&name, floor, of_cap, next.pinning.limit)?;
            of_cap -= floor;
        }
        Ok(())
    }
}

fn fits(name: &str, floor: u64, of_cap: u64, limit: Option<u64>) -> Result<(), String> {
    let (allowed, setting) = match limit {
        Some(limit) if limit < of_cap => (limit, "its policy's `pin`"),
        _ => (of_cap, "`pin_cap`"),
    };
    if floor <= allowed {
        return Ok(());
    }
    Err(format!(
        "{name} needs {} of pinned memory for the engine's buffers and the smallest staging, and \
         {setting} leaves it {}. Raise {setting}.",
        size_text(floor),
        size_text(allowed),
    ))
}
