//! What the supervisor and a child say to each other.
//!
//! The child's standard input is one end of a socket pair, which carries a JSON value a line in
//! both directions. The first line is a [`Job`]. The child exits when the socket closes. It logs
//! to standard error, where the engine's last words are found if it aborts.

mod answer;
mod job;
mod spec;
mod task;
mod worker;

pub use answer::*;
pub use job::*;
pub use spec::*;
pub use task::*;
pub use worker::*;
