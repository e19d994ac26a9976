//! The Unix sockets and the TCP port, and the connections that they accept.

mod connections;
mod hand_over;
mod port;
mod sockets;

pub use connections::{ClientSettings, Connections, OneTooMany, raise_descriptor_limit};
pub use hand_over::HandOver;
pub use port::TcpListenerControl;
pub use sockets::{Sockets, activated};
