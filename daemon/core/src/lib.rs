//! The supervisor's decisions: which model gets a worker, where it goes, and what it may pin.
//!
//! [`Core`] takes events and returns actions. It does no I/O and reads no clock, so it is tested
//! without processes. An event only records what has happened. What follows from it is then worked
//! out from the state alone, so the order in which things happen makes no special cases.
//!
//! A load goes through the modules in this order: `callers` queues a request, `surveys` reads the
//! model's files, `loading` probes the devices, has `eviction` find room, books it in the `ledger`,
//! makes a dry run and takes a lease from `leases`, and `workers` follows the process to its end.

mod admission;
mod callers;
mod candidate;
mod catalogue;
mod events;
mod eviction;
mod failures;
mod fallback;
mod leases;
mod ledger;
mod loading;
mod model;
mod pending_reloads;
mod pin_minimum;
mod probes;
mod probing;
mod saved_models;
mod state;
mod status;
mod surveys;
#[cfg(test)]
mod tests;
mod workers;

pub use candidate::LoadCandidate;
pub use catalogue::{AffectedModel, Reconfigured};
pub use events::*;
pub use ledger::Ledger;
pub use model::Worker;
pub use pin_minimum::minimum_fits;
pub use state::Core;
