//! Serves the connections of one socket or port, and lets no client hold one for ever.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use berth_config::{Limits, Listen};
use berth_protocol::Tenant;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;

/// On each socket, so that a crowd on one leaves `ctl` its own.
const MOST: usize = 1024;
/// Further connections that are taken only to be told so. Any more wait to be accepted.
const SPARE: usize = 128;
/// The most that a connection buffers each way, and so the longest head.
const BUFFER: usize = 64 << 10;
/// How long a spare one may take to ask.
const SPARE_PATIENCE: Duration = Duration::from_secs(2);
/// How long a client that was accepted just before a hand-over gets to make its request.
const LAST_REQUESTS: Duration = Duration::from_secs(2);

/// Marks the requests of a connection past the limit.
#[derive(Clone, Copy)]
pub struct OverLimit {
    pub limit: usize,
}

/// Marks whose a request is.
#[derive(Clone, Copy)]
pub struct Caller(pub Tenant);

impl Caller {
    /// Never a user's number, which has 32 bits.
    pub fn with_key(key: &[u8]) -> Self {
        let digest = Sha256::digest(key);
        Self(Tenant::from_le_bytes(*digest.first_chunk().expect("it has 32 bytes")) | 1 << 127)
    }
}

pub fn peer_user(stream: &UnixStream) -> Option<Caller> {
    Some(Caller(stream.peer_cred().ok()?.uid().into()))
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
    /// The task that owns the listener.
    accepting: Mutex<Option<JoinHandle<()>>>,
    /// Set when connections are to close, each after its running request.
    closing: watch::Sender<bool>,
}

/// The usual 1,024 descriptors would run out before the connections do, and no worker could start.
pub fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

impl Connections {
    pub fn new(routes: Router, settings: watch::Receiver<ClientSettings>) -> Arc<Self> {
        Arc::new(Self {
            routes,
            settings,
            places: Arc::new(Semaphore::new(MOST + SPARE)),
            accepting: Mutex::default(),
            closing: watch::Sender::new(false),
        })
    }

    /// `identify` says whose a connection's requests are, unless each has to say that itself.
    pub async fn listen<L: Listener>(
        self: &Arc<Self>,
        listener: L,
        identify: fn(&L::Io) -> Option<Caller>,
    ) {
        *self.accepting.lock().await = Some(tokio::spawn(self.clone().accept(listener, identify)));
    }

    pub async fn is_listening(&self) -> bool {
        self.accepting.lock().await.is_some()
    }

    /// Returns once the listener is closed. The connections go on.
    pub async fn stop_listening(&self) {
        if let Some(accepting) = self.accepting.lock().await.take() {
            accepting.abort();
            let _ = accepting.await;
        }
    }

    /// Leaves the socket to the next daemon, where the service manager keeps it open for new
    /// clients. Accepted ones cannot go back, so their requests must reach the core before it stops.
    pub async fn hand_over(&self) {
        self.stop_listening().await;
        let _ = timeout(LAST_REQUESTS, self.all_closed()).await;
        self.closing.send_replace(true);
    }

    /// Returns once every connection has finished its running request.
    pub async fn close(&self) {
        self.stop_listening().await;
        self.closing.send_replace(true);
        self.all_closed().await;
    }

    async fn all_closed(&self) {
        let _ = self.places.acquire_many((MOST + SPARE) as u32).await;
    }

    async fn accept<L: Listener>(
        self: Arc<Self>,
        mut listener: L,
        identify: fn(&L::Io) -> Option<Caller>,
    ) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            let (stream, _) = listener.accept().await;
            let caller = identify(&stream);
            let is_spare = self.places.available_permits() < SPARE;
            let limits = self.settings.borrow().limits;
            let mut stream = TimeoutStream::new(stream);
            stream.set_write_timeout(Some(limits.slow_reader));
            let routes = TowerToHyperService::new(self.routes.clone());
            let service = service_fn(move |mut request: Request<_>| {
                if is_spare {
                    request.extensions_mut().insert(OverLimit { limit: MOST });
                }
                caller.map(|caller| request.extensions_mut().insert(caller));
                routes.call(request)
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(if is_spare {
                    SPARE_PATIENCE
                } else {
                    limits.slow_request
                })
                .max_buf_size(BUFFER)
                .keep_alive(!is_spare)
                .serve_connection(TokioIo::new(Box::pin(stream)), service);
            let mut closing = self.closing.subscribe();
            tokio::spawn(async move {
                let (mut connection, _place) = (pin!(connection), place);
                // An error here is the client's own, and it is gone.
                tokio::select! {
                    biased;
                    _ = connection.as_mut() => return,
                    _ = closing.wait_for(|&closing| closing) => {}
                }
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            });
        }
    }
}
