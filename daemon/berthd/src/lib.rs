//! The supervisor. It owns the config, the ledger and the sockets, and leaves the engine to its
//! children.

#![forbid(unsafe_code)]

mod children;
mod cli;
mod config;
mod core;
mod daemon;
mod hand_over;
mod host;
mod http;
mod lend;
mod loaded_list;
mod logging;
mod metrics;
mod preview;
mod reload;
mod requests;
mod service;
mod sockets;
mod supervisor;

pub use cli::run;
