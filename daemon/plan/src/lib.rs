//! Places a surveyed model on a machine's devices. Pure: no I/O and no clock.

mod placement;

pub use placement::*;
