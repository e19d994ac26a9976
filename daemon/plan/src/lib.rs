//! Places a surveyed model on a machine's devices. Pure: no I/O and no clock.
//!
//! To load a model:
//!
//! 1. Get its [`Survey`] from a child. It depends on the files and the [`ContextSettings`] alone.
//! 2. Call [`plan`] with empty [`Margins`].
//! 3. Dry-run the [`Placement`] on the real devices, and give the [`Usage`] to [`Margins::check`].
//! 4. If that says to plan again, go back to 2 with the same margins.
//! 5. Book [`Planned::booking`] and load. The worker's own [`Usage`] goes through
//!    [`Planned::measured`] too, and replaces the booking.

mod batch;
mod cut;
mod dense;
mod experts;
mod finish;
mod found;
mod input;
mod joint;
mod kernel_notes;
mod kernels;
mod machine;
mod notes;
mod partial;
mod placement;
mod planned;
mod planner;
mod policy;
mod pools;
mod refusal;
mod sizes;
mod spread;
mod survey;

pub use found::{DeviceId, FoundDevice, InvalidDeviceId, join_devices};
pub use input::PlanInput;
pub use machine::{DRIVER_RESERVE, Device, DeviceKind, HOST, Host, Machine, device_budget};
pub use placement::*;
pub use planned::{Booking, Margins, Planned};
pub use planner::plan;
pub use policy::{
    BATCH, CONTEXT_MULTIPLE, ContextLength, ContextSettings, LARGE_BATCH, LEAST_DEFAULT_CONTEXT,
    Policy, Strategy,
};
pub use refusal::{Refusal, Shortfall};
pub use survey::{Compute, Experts, Layer, Matrix, OwnKernels, Sample, Survey, Weight};
