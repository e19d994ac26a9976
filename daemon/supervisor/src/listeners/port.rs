//! The TCP port, which is there only where the config asks for it.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::serve::{Listener, ListenerExt};
use berth_config::{Config, Listen};
use tokio::net::TcpSocket;
use tokio::sync::watch;

use super::{ClientSettings, Connections};

/// Room for a burst of clients, which would otherwise wait a second to try again.
const BACKLOG: u32 = 1024;

pub struct Port {
    pub connections: Arc<Connections>,
    pub settings: watch::Sender<ClientSettings>,
}

impl Port {
    /// Puts a config's `listen`, keys and limits in force, unless the address cannot be had.
    pub async fn apply(&self, config: &Config) -> Result<(), String> {
        let address = |listen: &Option<Listen>| listen.as_ref().map(|listen| listen.address);
        let now = address(&self.settings.borrow().listen);
        let (next, mut listener) = (address(&config.listen), Ok(None));
        if now != next || !self.connections.is_listening().await {
            // The old address goes first, since the new one may overlap it.
            self.connections.stop_listening().await;
            listener = next.map(bind).transpose();
        }
        let (outcome, listener) = match listener {
            Ok(listener) => {
                self.settings.send_replace(ClientSettings {
                    limits: config.limits,
                    listen: config.listen.clone(),
                });
                (Ok(()), listener.map(Ok))
            }
            Err(cause) => (Err(cause), now.map(bind)),
        };
        match listener {
            Some(Ok(listener)) => self.connections.listen(listener, |_| None).await,
            Some(Err(cause)) => tracing::error!("{cause}"),
            None => {}
        }
        outcome
    }
}

fn bind(address: SocketAddr) -> Result<impl Listener, String> {
    let listen = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = listen()
        .map_err(|error| format!("cannot listen on {address}: {error}. Set another `listen`"))?;
    tracing::info!("listening on {address}");
    // Otherwise each token of a stream waits for the one before it to be acknowledged.
    Ok(listener.tap_io(|stream| drop(stream.set_nodelay(true))))
}
