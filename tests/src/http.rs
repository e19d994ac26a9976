//! A blocking HTTP client for the daemon's sockets.
//!
//! It speaks HTTP/1.0, so that a body simply lasts until the connection closes.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::Value;

use crate::process::PATIENCE;

#[derive(Clone)]
pub struct Socket {
    pub path: PathBuf,
}

impl Socket {
    pub fn get(&self, route: &str) -> Response {
        Response::read(self.send("GET", route, b""))
    }

    /// Returns once the head has arrived.
    pub fn post(&self, route: &str, body: &Value) -> Response {
        self.post_bytes(route, body.to_string().as_bytes())
    }

    pub fn post_bytes(&self, route: &str, body: &[u8]) -> Response {
        Response::read(self.send("POST", route, body))
    }

    /// Sends a request and reads nothing. Dropping the result is a client that leaves.
    pub fn send(&self, method: &str, route: &str, body: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(&self.path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!(
            "{method} {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        // The daemon may refuse a large body, and close, before all of it is written.
        let _ = stream
            .write_all(head.as_bytes())
            .and_then(|()| stream.write_all(body));
        stream
    }
}

pub struct Response {
    pub status: u16,
    head: Vec<String>,
    body: BufReader<UnixStream>,
}

impl Response {
    pub fn read(stream: UnixStream) -> Self {
        let mut body = BufReader::new(stream);
        let lines = body.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = head
            .first()
            .expect("a response")
            .split(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        Self { status, head, body }
    }

    /// `name` is in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.head.iter();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(self) -> String {
        let length = self.header("content-length");
        let length = length.map_or(u64::MAX, |length| length.parse().unwrap());
        std::io::read_to_string(self.body.take(length)).unwrap()
    }

    /// The body of a response that must have this status.
    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        let (got, text) = (self.status, self.text());
        assert_eq!(got, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The message of an error that must have this status.
    #[track_caller]
    pub fn error(self, status: u16) -> String {
        self.json(status)["error"]["message"]
            .as_str()
            .expect("an error envelope")
            .to_owned()
    }

    /// The server-sent events of a stream that must have begun.
    #[track_caller]
    pub fn events(self) -> Events {
        let status = self.status;
        assert_eq!(status, 200, "{}", self.text());
        Events {
            body: self.body,
            done: false,
        }
    }
}

/// Yields each event's JSON, as it arrives.
pub struct Events {
    body: BufReader<UnixStream>,
    /// Whether `[DONE]` has been read.
    pub done: bool,
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut lines = self.body.by_ref().lines().map(Result::unwrap);
        let data = lines.find_map(|line| line.strip_prefix("data: ").map(str::to_owned))?;
        self.done = data == "[DONE]";
        (!self.done).then(|| serde_json::from_str(&data).unwrap())
    }
}
