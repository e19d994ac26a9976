//! The routes of the two sockets and the port.

mod access;
mod app;
mod body;
mod control;
mod inference;
mod pull;
mod routes;
mod streams;

pub use app::App;
pub use routes::{api_routes, control_routes, port_routes};
