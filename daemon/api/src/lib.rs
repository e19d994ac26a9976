//! Wire types shared by `berthd` and `ctl`. Every size is in bytes.

mod pin;
mod plan;

pub use pin::PinnedBy;
pub use plan::{Place, Plan};
