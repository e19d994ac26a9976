//! The one owner of the ledger and of the models' states.
//!
//! It takes events and returns actions. It does no I/O and reads no clock, so it is tested without
//! processes. An event only records what has happened; what follows from it is then worked out
//! from the state alone, so the order in which things happen makes no special cases.

mod admission;
mod aliases;
mod callers;
mod catalogue;
mod events;
mod eviction;
mod failures;
mod floors;
mod leases;
mod ledger;
mod loading;
mod model;
mod probes;
mod probing;
mod restart;
mod room;
mod settling;
mod state;
mod status;
mod surveys;
#[cfg(test)]
mod tests;
mod workers;

pub use catalogue::{Loaded, Reconfigured, Running};
pub use events::*;
pub use floors::floor_fits;
pub use ledger::Ledger;
pub use room::Applicant;
pub use state::Core;
