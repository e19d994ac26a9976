//! Checks that each model's minimum lease fits the pin cap and its policy's `pin`.

use berth_api::size_text;
use berth_config::Config;

use crate::model::{Model, Worker};
use crate::{Core, WorkerId};

impl Core {
    /// Whether a model that is about to load can have this minimum lease, once the workers in
    /// `gone` have ended.
    pub(crate) fn check_minimum(
        &self,
        name: &str,
        minimum: u64,
        gone: &[WorkerId],
    ) -> Result<(), String> {
        let of_staying = |worker: &Worker| match gone.contains(&worker.id) {
            true => 0,
            false => self.leases.minimum(worker.id),
        };
        let model = &self.models[name];
        let of_all: u64 = self.workers().map(of_staying).sum();
        let own: u64 = model.workers.iter().map(of_staying).sum();
        let limit = model.config.pinning.limit;
        minimum_fits(
            name,
            self.leases.whole_pages(minimum),
            self.leases.cap().saturating_sub(of_all),
            limit.map(|limit| limit.saturating_sub(own)),
        )
    }

    /// Whether the loaded models that `config` keeps would still have their minimum leases.
    pub(crate) fn check_minimums(&self, config: &Config) -> Result<(), String> {
        let mut of_cap = self.host.pin_cap(config.pin_cap);
        for (name, (next, _)) in self.catalogue(config) {
            let staying = self.models.get(&name).into_iter().flat_map(Model::staying);
            let minimum = staying.map(|worker| self.leases.minimum(worker.id)).sum();
            minimum_fits(&name, minimum, of_cap, next.pinning.limit)?;
            of_cap -= minimum;
        }
        Ok(())
    }
}

pub fn minimum_fits(
    name: &str,
    minimum: u64,
    of_cap: u64,
    limit: Option<u64>,
) -> Result<(), String> {
    let (allowed, setting) = match limit {
        Some(limit) if limit < of_cap => (limit, "its policy's `pin`"),
        _ => (of_cap, "`pin_cap`"),
    };
    if minimum <= allowed {
        return Ok(());
    }
    Err(format!(
        "{name} needs {} of pinned memory for the engine's buffers and the smallest staging, and \
         {setting} leaves it {}. Raise {setting}.",
        size_text(minimum),
        size_text(allowed),
    ))
}
