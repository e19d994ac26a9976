//! What runs in `berthd`'s children: a model's worker, and the short jobs.

mod channel;
mod child;
mod cores;
mod error;
mod heartbeat;
mod kv_trial;
mod lend;
pub mod load;
pub mod probe;
pub mod pull;
mod sandbox;
mod serve;
pub mod survey;
mod wire;

pub use child::run_child;
pub use cores::cores;
pub use error::Error;
pub use lend::lend;
