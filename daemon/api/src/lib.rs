//! Wire types shared by `berthd` and `ctl`. Every size is in bytes.

pub mod control;
pub mod folders;
mod kernels;
mod pin;
mod plan;
mod pull;
mod rejection;
mod status;

pub use kernels::{Fallback, KernelUse, Repack, WeightKind};
pub use pin::PinnedBy;
pub use plan::{Place, Plan, ranges_text, size_text};
pub use pull::{HubEnv, PullProgress, PullRequest, StoredModel};
pub use rejection::Rejection;
pub use status::{
    CacheCounts, DeviceStatus, HostStatus, ListedModel, ModelOrigin, ModelState, ModelStatus,
    PinStatus, Status,
};
