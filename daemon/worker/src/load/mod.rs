//! Carries a placement out, for real or as a dry run.

mod checks;
mod file_guard;
mod loaded;
mod options;
mod part;
mod pattern;
#[cfg(test)]
mod tests;
mod usage;

pub use checks::{check_tokenizer, dry_run};
pub use loaded::LoadedModel;
pub(crate) use options::{
    cache_type, context_options, dry_run_options, header_max, memory_kind, open_device,
};
