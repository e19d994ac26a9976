//! What runs in `berthd`'s children: probe, survey, pull and the batching loop.

pub mod probe;
pub mod protocol;
pub mod pull;
pub mod survey;
