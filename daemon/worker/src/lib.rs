//! What runs in `berthd`'s children: a model's worker, and the short jobs.

mod channel;
mod child;
mod cores;
mod error;
mod heartbeat;
mod lend;
pub mod load;
pub mod probe;
pub mod pull;
mod serve;
pub mod survey;

pub use child::run_child;
pub use cores::cores;
pub use error::Error;
pub use lend::lend;
