//! The `berthd` program: the supervisor, or one of its children, or a lender of a device.

#![forbid(unsafe_code)]

mod cli;
mod lend;
mod logging;

pub use cli::run;
