//! The Unix sockets and the TCP port, and the connections that they accept.

mod connections;
mod port;
mod sockets;

pub use connections::{ClientSettings, Connections, OverLimit, raise_descriptor_limit};
pub use port::Port;
pub use sockets::{Sockets, activated};
