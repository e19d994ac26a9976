//! The supervisor. It owns the config, the ledger and the sockets, and leaves the engine to its
//! children.

#![forbid(unsafe_code)]

mod children;
mod cli;
mod config;
mod core;
mod daemon;
mod host;
mod http;
mod lend;
mod logging;
mod preview;
mod reload;
mod service;
mod sockets;
mod supervisor;

pub use cli::run;
