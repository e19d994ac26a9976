//! Everything that calls the engine runs in a child, where an abort costs only that child.

pub mod jobs;
mod process;
mod worker;

pub use worker::{Answers, Worker};
