//! The config: read from its layers, checked, and with every default filled in.

mod clients;
mod host_limits;
mod keys;
mod layers;
mod model_keys;
mod policy_keys;
mod rig;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod values;

pub use clients::Listen;
pub use host_limits::HostLimits;
pub use layers::{ConfigError, suggest};
pub use rig::Rig;
pub use settings::*;
pub use source::{Source, is_drop_in};
pub use values::Amount;
