//! The harness of the end-to-end tests: the real `berthd` and `ctl`, on real sockets.
//!
//! It runs the binaries that lie in the same target folder as the test, so build first. Anything
//! unexpected panics, with the daemon's log.

mod daemon;
pub mod extremes;
mod http;
pub mod hub;
mod lent;
mod process;
pub mod prompts;
mod real;
mod wire;

pub use daemon::{Daemon, Site};
pub use http::{Events, Response, Socket};
pub use lent::{Lent, free_port};
pub use process::{
    Output, Running, binary, can_lock, descriptors, heap_memory, is_alive, peak_memory, run,
    signal, vm_lck, wait_for, wait_within,
};
pub use real::{GRANITE, I_QUANTS, SMOLLM2, Types, real_model, real_model_in};
pub use wire::{Flaw, Wire};

pub const MIB: u64 = 1 << 20;
