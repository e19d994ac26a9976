//! The Unix sockets and the TCP port, and the connections that they accept.

mod connections;
mod port;
mod sockets;

pub use connections::{
    Caller, ClientSettings, Connections, OverLimit, peer_user, raise_descriptor_limit,
};
pub use port::Port;
pub use sockets::{Sockets, activated};
