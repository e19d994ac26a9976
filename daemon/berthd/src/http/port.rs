//! The TCP port, which is there only where the config asks for it, and its key.

use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_REQUEST_HEADERS,
    AUTHORIZATION, WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::serve::{Listener, ListenerExt};
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, oneshot, watch};

use super::connections::Connections;
use super::{ApiError, ClientTerms, Terms, body};
use crate::config::Config;

/// Room for a burst of clients, which would otherwise wait a second to try again.
const BACKLOG: u32 = 1024;

type Order = (ClientTerms, oneshot::Sender<Result<(), String>>);

/// Puts a config's `listen`, keys and limits in force.
#[derive(Clone)]
pub struct Doors(mpsc::UnboundedSender<Order>);

pub struct Port {
    orders: mpsc::UnboundedReceiver<Order>,
    terms: watch::Sender<ClientTerms>,
}

impl Doors {
    pub fn new(config: &Config) -> (Self, Port, Terms) {
        let (doors, orders) = mpsc::unbounded_channel();
        let closed = ClientTerms {
            limits: config.limits,
            listen: None,
        };
        let (terms, in_force) = watch::channel(closed);
        (Self(doors), Port { orders, terms }, in_force)
    }

    /// Changes nothing if the address cannot be had.
    pub async fn follow(&self, config: &Config) -> Result<(), String> {
        let (caller, outcome) = oneshot::channel();
        let terms = ClientTerms {
            limits: config.limits,
            listen: config.listen.clone(),
        };
        let _ = self.0.send((terms, caller));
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
            let (terms, caller) = tokio::select! {
                Some(order) = self.orders.recv() => order,
                () = connections.closing() => break,
                () = accept => break,
            };
            let (now, next) = (self.terms.borrow().address(), terms.address());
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
                self.terms.send_replace(terms);
            }
            let _ = caller.send(outcome);
        }
        drop((listener, self.orders));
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

pub async fn require_key(State(terms): State<Terms>, request: Request, next: Next) -> Response {
    let listen = terms.borrow().listen.clone();
    if listen
        .is_some_and(|listen| offered_keys(request.headers()).any(|key| listen.keys.admit(key)))
    {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong. Send one from `api_key_file` as \
                   `Authorization: Bearer KEY` or as `x-api-key`";
    let error = body::turn_away(request, ApiError::new(StatusCode::UNAUTHORIZED, message)).await;
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme
            .eq_ignore_ascii_case(b"bearer ")
            .then(|| key.trim_ascii())
    });
    bearer
        .into_iter()
        .chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

/// For chat apps that run in a browser. Any page may ask, since none gets in without the key.
pub async fn admit_browsers(request: Request, next: Next) -> Response {
    let mut response = match request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS) {
        Some(asked) if request.method() == Method::OPTIONS => (
            StatusCode::NO_CONTENT,
            [(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())],
        )
            .into_response(),
        _ => next.run(request).await,
    };
    response
        .headers_mut()
        .insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response
}
