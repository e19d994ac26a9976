//! HTTP over the daemon's socket.

use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use berth_api::control::{ErrorBody, Update};
use berth_api::folders::{API_SOCKET, CONTROL_SOCKET, Folders};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::access;
use crate::output::Failure;

/// The daemon reports its state at once, even during a load.
const PROMPT_REPLY: Duration = Duration::from_secs(10);

pub struct Client {
    /// The first that answers is used.
    sockets: Vec<PathBuf>,
}

impl Client {
    pub fn new(run_dir: Option<PathBuf>) -> Self {
        let usual = || {
            Folders::user(env::var_os)
                .into_iter()
                .chain([Folders::system()])
                .map(|folders| folders.run_dir)
                .collect()
        };
        let folders: Vec<_> = run_dir.map_or_else(usual, |folder| vec![folder]);
        Self {
            sockets: folders
                .iter()
                .map(|folder| folder.join(CONTROL_SOCKET))
                .collect(),
        }
    }

    /// For a user who may not control the daemon: the way to its inference socket.
    pub async fn without_control(&self) -> Option<Self> {
        for socket in &self.sockets {
            // A connection that succeeds shows that this user has control.
            if UnixStream::connect(socket).await.err()?.kind() == ErrorKind::PermissionDenied {
                let sockets = vec![socket.with_file_name(API_SOCKET)];
                return Some(Self { sockets });
            }
        }
        None
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, Failure> {
        self.send(Method::GET, route, Vec::new())
            .await?
            .json()
            .await
    }

    /// For a route that always answers at once, unless the daemon has hung.
    pub async fn get_promptly<T: DeserializeOwned>(&self, route: &str) -> Result<T, Failure> {
        let silent =
            |_| Failure::NoDaemon(format!("berthd did not answer within {PROMPT_REPLY:?}"));
        timeout(PROMPT_REPLY, self.get(route))
            .await
            .map_err(silent)?
    }

    pub async fn post(&self, route: &str, body: &impl Serialize) -> Result<ResponseBody, Failure> {
        let body = serde_json::to_vec(body).map_err(|error| Failure::Refused(error.to_string()))?;
        self.send(Method::POST, route, body).await
    }

    /// Posts to a route that answers with one JSON value.
    pub async fn call<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, Failure> {
        self.post(route, body).await?.json().await
    }

    async fn send(
        &self,
        method: Method,
        route: &str,
        body: Vec<u8>,
    ) -> Result<ResponseBody, Failure> {
        let (mut sender, connection) = http1::handshake(TokioIo::new(self.connect().await?))
            .await
            .map_err(cut_off)?;
        tokio::spawn(connection);
        let request = Request::builder()
            .method(method)
            .uri(route)
            .header(header::HOST, "berth");
        let request = request
            .body(Full::new(Bytes::from(body)))
            .expect("the routes are valid");
        let response = sender.send_request(request).await.map_err(cut_off)?;
        let succeeded = response.status().is_success();
        let reply = ResponseBody {
            body: response.into_body(),
            unread: Vec::new(),
        };
        if succeeded {
            return Ok(reply);
        }
        Err(Failure::Refused(
            reply.json::<ErrorBody>().await?.to_string(),
        ))
    }

    async fn connect(&self) -> Result<UnixStream, Failure> {
        let mut tried = Vec::new();
        let mut way_out = "Start berthd, or give its folder with --run-dir".to_owned();
        for socket in &self.sockets {
            match UnixStream::connect(socket).await {
                Ok(stream) => return Ok(stream),
                Err(error) => {
                    if error.kind() == ErrorKind::PermissionDenied {
                        way_out = access::way_in(socket);
                    }
                    tried.push(format!("{} ({})", socket.display(), reason(&error)));
                }
            }
        }
        Err(Failure::NoDaemon(format!(
            "no daemon answers at {}. {way_out}",
            tried.join(" or ")
        )))
    }
}

fn reason(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => "no such socket".into(),
        ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied => error.kind().to_string(),
        _ => error.to_string(),
    }
}

/// The body of a response that has begun well.
pub struct ResponseBody {
    body: Incoming,
    unread: Vec<u8>,
}

impl ResponseBody {
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Failure> {
        parse(&self.body.collect().await.map_err(cut_off)?.to_bytes())
    }

    /// The next line, as soon as it has arrived. The caller knows which one is the last.
    pub async fn line(&mut self) -> Result<Vec<u8>, Failure> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(self.unread.drain(..=end).collect());
            }
            let frame = self
                .body
                .frame()
                .await
                .ok_or_else(|| cut_off("the reply ended early"))?;
            self.unread
                .extend(frame.map_err(cut_off)?.into_data().unwrap_or_default());
        }
    }

    /// Reads the updates of slow work up to its outcome.
    pub async fn follow<T: DeserializeOwned, P: DeserializeOwned>(
        mut self,
        mut show: impl FnMut(P),
    ) -> Result<T, Failure> {
        loop {
            match parse(&self.line().await?)? {
                Update::Progress(progress) => show(progress),
                Update::Done(outcome) => return Ok(outcome),
                Update::Failed(cause) => return Err(Failure::Refused(cause)),
            }
        }
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(bytes).map_err(|error| {
        Failure::Refused(format!(
            "cannot read berthd's reply ({error}). Are ctl and berthd of the same version?"
        ))
    })
}

fn cut_off(cause: impl Display) -> Failure {
    Failure::NoDaemon(format!("berthd stopped answering: {cause}"))
}
