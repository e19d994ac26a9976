//! Leaves the inference socket to the next daemon, where the service manager keeps it open.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Connections;

/// How long a client that has just been accepted gets to make its request.
const LAST_REQUESTS: Duration = Duration::from_secs(2);

pub struct HandOver {
    connections: Arc<Connections>,
    accepting: JoinHandle<()>,
    _close_when_dropped: watch::Sender<()>,
}

impl HandOver {
    /// Starts to serve the socket. The task ends with the last connection after [`Self::leave`].
    pub fn serve(
        connections: impl FnOnce(watch::Receiver<()>) -> Connections,
        mut socket: UnixListener,
    ) -> (Self, JoinHandle<()>) {
        let (close, closing) = watch::channel(());
        let connections = Arc::new(connections(closing));
        let (taking, serving) = (connections.clone(), connections.clone());
        let hand_over = Self {
            connections,
            accepting: tokio::spawn(async move { taking.accept(&mut socket).await }),
            _close_when_dropped: close,
        };
        let served = tokio::spawn(async move {
            serving.closing().await;
            serving.closed().await;
        });
        (hand_over, served)
    }

    /// New clients wait in the socket from now on. Those that were accepted cannot go back there,
    /// so their requests must reach the core before it stops.
    pub async fn leave(self) {
        self.accepting.abort();
        let _ = timeout(LAST_REQUESTS, self.connections.closed()).await;
    }
}
