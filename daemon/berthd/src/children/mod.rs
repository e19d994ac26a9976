//! Everything that calls the engine runs in a child, where an abort costs only that child.

pub mod jobs;
mod link;
mod process;
mod silence;
mod worker;

pub use link::Attendant;
pub use worker::{Attempt, Delivery, Errand, Worker};
