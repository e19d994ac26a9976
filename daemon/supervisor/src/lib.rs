//! The supervisor: the daemon around the core. It owns the sockets, the children and the reloads.

#![forbid(unsafe_code)]

mod answers;
mod children;
mod config_watch;
mod daemon;
mod driver;
mod handle;
mod host;
mod http;
mod listeners;
mod loaded_list;
mod memory;
mod metrics;
mod pending;
mod preview;
mod reload;
mod service;

pub use daemon::run;
pub use host::read_limits;
pub use listeners::activated;
pub use metrics::DROPPED_LOG_LINES;
