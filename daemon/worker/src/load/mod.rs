//! Carries a placement out, for real or as a dry run.

mod dry_run;
mod file_guard;
mod loaded;
mod options;
mod part;
mod pattern;
#[cfg(test)]
mod tests;
mod usage;

pub use dry_run::{check, check_tokenizer};
pub use loaded::LoadedModel;
pub(crate) use options::{cache_type, context_options, dry_run_options, header_max, open_device};
