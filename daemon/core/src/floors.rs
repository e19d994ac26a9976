//! The pinned memory that models cannot do without.

use berth_api::size_text;

use super::model::{Model, Worker};
use super::{Core, WorkerId};
use berth_config::Config;

impl Core {
    /// Whether a model that is about to load can have this floor, once the workers in `gone` have
    /// ended.
    pub(super) fn check_floor(
        &self,
        name: &str,
        floor: u64,
        gone: &[WorkerId],
    ) -> Result<(), String> {
        let of_staying = |worker: &Worker| match gone.contains(&worker.id) {
            true => 0,
            false => self.leases.floor(worker.id),
        };
        let model = &self.models[name];
        let of_all: u64 = self.workers().map(of_staying).sum();
        let own: u64 = model.workers.iter().map(of_staying).sum();
        let limit = model.config.pinning.limit;
        floor_fits(
            name,
            self.leases.whole_pages(floor),
            self.leases.cap().saturating_sub(of_all),
            limit.map(|limit| limit.saturating_sub(own)),
        )
    }

    /// Whether the loaded models that `config` keeps would still have theirs.
    pub(super) fn check_floors(&self, config: &Config) -> Result<(), String> {
        let mut of_cap = self.host.pin_cap(config.pin_cap);
        for (name, (next, _)) in self.catalogue(config) {
            let staying = self.models.get(&name).into_iter().flat_map(Model::staying);
            let floor = staying.map(|worker| self.leases.floor(worker.id)).sum();
            floor_fits(&name, floor, of_cap, next.pinning.limit)?;
            of_cap -= floor;
        }
        Ok(())
    }
}

pub fn floor_fits(name: &str, floor: u64, of_cap: u64, limit: Option<u64>) -> Result<(), String> {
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
