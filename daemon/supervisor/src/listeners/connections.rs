//! Serves the connections of one socket or port, and lets no client hold one for ever.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use berth_config::{Limits, Listen};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Semaphore, watch};
use tokio_io_timeout::TimeoutStream;

/// On each socket, so that a crowd on one leaves `ctl` its own.
const MOST: usize = 1024;
/// Further connections that are taken only to be told so. Any more wait to be accepted.
const SPARE: usize = 128;
/// How long one of those may take to ask.
const SPARE_PATIENCE: Duration = Duration::from_secs(2);

/// Marks the requests of a connection past the limit.
#[derive(Clone, Copy)]
pub struct OneTooMany {
    pub limit: usize,
}

/// What the config in force says of clients.
#[derive(Clone)]
pub struct ClientSettings {
    pub limits: Limits,
    pub listen: Option<Listen>,
}

pub struct Connections {
    routes: Router,
    settings: watch::Receiver<ClientSettings>,
    places: Arc<Semaphore>,
    /// Changes or ends when connections are to close, each after its running request.
    closing: watch::Receiver<()>,
}

/// The usual 1,024 descriptors would run out before the connections do, and no worker could start.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

impl Connections {
    pub fn new(
        routes: Router,
        settings: watch::Receiver<ClientSettings>,
        closing: watch::Receiver<()>,
    ) -> Self {
        Self {
            routes,
            settings,
            places: Arc::new(Semaphore::new(MOST + SPARE)),
            closing,
        }
    }

    /// Ends once it is time to close and every connection has.
    pub async fn serve(self, mut listener: impl Listener) {
        tokio::select! {
            biased;
            () = self.closing() => {}
            () = self.accept(&mut listener) => {}
        }
        drop(listener);
        self.closed().await;
    }

    pub async fn closing(&self) {
        let _ = self.closing.clone().changed().await;
    }

    pub async fn closed(&self) {
        let _ = self.places.acquire_many((MOST + SPARE) as u32).await;
    }

    /// Goes on until it is dropped, which leaves the connections running.
    pub async fn accept(&self, listener: &mut impl Listener) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            let (stream, _) = listener.accept().await;
            let is_spare = self.places.available_permits() < SPARE;
            let limits = self.settings.borrow().limits;
            let mut stream = TimeoutStream::new(stream);
            stream.set_write_timeout(Some(limits.slow_reader));
            let routes = TowerToHyperService::new(self.routes.clone());
            let service = service_fn(move |mut request: Request<_>| {
                if is_spare {
                    request.extensions_mut().insert(OneTooMany { limit: MOST });
                }
                routes.call(request)
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(if is_spare {
                    SPARE_PATIENCE
                } else {
                    limits.slow_request
                })
                .keep_alive(!is_spare)
                .serve_connection(TokioIo::new(Box::pin(stream)), service);
            let mut closing = self.closing.clone();
            tokio::spawn(async move {
                let (mut connection, _place) = (pin!(connection), place);
                // An error here is the client's own, and it is gone.
                tokio::select! {
                    biased;
                    _ = connection.as_mut() => return,
                    _ = closing.changed() => connection.as_mut().graceful_shutdown(),
                }
                let _ = connection.await;
            });
        }
    }
}
