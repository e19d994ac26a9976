//! Plans a worker's steps, and keeps its prefix cache.
//!
//! Both are pure: they read no clock and run no model, and reach the engine only through
//! [`Memory`]. So they are tested on a model of each kind of memory.

mod memory;
mod prefix_cache;
mod scheduler;
mod sequence;
mod step;
#[cfg(test)]
mod tests;

pub use memory::Memory;
pub use scheduler::{Request, Scheduler};
pub use step::*;
