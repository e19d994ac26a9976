//! Everything that calls the engine runs in a child, where an abort costs only that child.

mod connection;
pub mod jobs;
mod last_words;
mod process;
mod watchdog;

pub use connection::{Outgoing, WorkerHandle};
