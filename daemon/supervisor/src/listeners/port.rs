//! The TCP port, which is there only where the config asks for it.

use std::net::SocketAddr;

use axum::serve::{Listener, ListenerExt};
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, oneshot, watch};

use super::{ClientSettings, Connections};
use berth_config::Config;

/// Room for a burst of clients, which would otherwise wait a second to try again.
const BACKLOG: u32 = 1024;

type Change = (ClientSettings, oneshot::Sender<Result<(), String>>);

/// Puts a config's `listen`, keys and limits in force.
#[derive(Clone)]
pub struct TcpListenerControl(mpsc::UnboundedSender<Change>);

pub struct Port {
    changes: mpsc::UnboundedReceiver<Change>,
    settings: watch::Sender<ClientSettings>,
}

impl TcpListenerControl {
    pub fn new(config: &Config) -> (Self, Port, watch::Receiver<ClientSettings>) {
        let (control, changes) = mpsc::unbounded_channel();
        let closed = ClientSettings {
            limits: config.limits,
            listen: None,
        };
        let (settings, in_force) = watch::channel(closed);
        (Self(control), Port { changes, settings }, in_force)
    }

    /// Changes nothing if the address cannot be had.
    pub async fn apply(&self, config: &Config) -> Result<(), String> {
        let (caller, outcome) = oneshot::channel();
        let settings = ClientSettings {
            limits: config.limits,
            listen: config.listen.clone(),
        };
        let _ = self.0.send((settings, caller));
        outcome.await.map_err(|_| "berthd is stopping")?
    }
}

impl Port {
    /// Ends once it is time to close and every connection has.
    pub async fn serve(mut self, connections: Connections) {
        let mut listener = None;
        loop {
            let accept = async {
                match &mut listener {
                    Some(listener) => connections.accept(listener).await,
                    None => std::future::pending().await,
                }
            };
            let (settings, caller) = tokio::select! {
                Some(change) = self.changes.recv() => change,
                () = connections.closing() => break,
                () = accept => break,
            };
            let address = |settings: &ClientSettings| Some(settings.listen.as_ref()?.address);
            let (now, next) = (address(&self.settings.borrow()), address(&settings));
            let mut outcome = Ok(());
            if now != next || listener.is_none() {
                // The old address goes first, since the new one may overlap it.
                drop(listener.take());
                match next.map(bind).transpose() {
                    Ok(bound) => listener = bound,
                    Err(cause) => {
                        outcome = Err(cause);
                        listener = now.and_then(|now| {
                            bind(now)
                                .inspect_err(|cause| tracing::error!("{cause}"))
                                .ok()
                        });
                    }
                }
            }
            if outcome.is_ok() {
                self.settings.send_replace(settings);
            }
            let _ = caller.send(outcome);
        }
        drop((listener, self.changes));
        connections.closed().await;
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
