//! A mock of the Hugging Face hub on loopback, with one repository. It also answers what is
//! sent to it as an HTTP proxy.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const REPO: &str = "acme/Tiny-GGUF";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE: usize = 4;

/// What goes wrong with one download.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Closes after this many bytes.
    Cut(usize),
    /// Falls silent after this many bytes, until the client leaves.
    Stall(usize),
    Status(u16),
    FlipBit,
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub target: String,
    pub token: Option<String>,
    /// Where the range starts.
    pub from: usize,
}

#[derive(Default)]
pub struct HubState {
    pub files: BTreeMap<String, Vec<u8>>,
    /// One for each of the next downloads.
    pub faults: VecDeque<Fault>,
    /// Without this token, every answer is 401.
    pub token: Option<String>,
    /// Downloads are sent on to this address.
    pub redirect: Option<String>,
    pub seen: Vec<Seen>,
}

#[derive(Clone)]
pub struct Hub {
    pub url: String,
    state: Arc<Mutex<HubState>>,
}

impl Hub {
    /// Serves the files of a folder as [`REPO`].
    pub fn of_folder(folder: impl AsRef<Path>) -> Self {
        let hub = Self::empty();
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            hub.put(
                entry.file_name().to_str().unwrap(),
                fs::read(entry.path()).unwrap(),
            );
        }
        hub
    }

    pub fn empty() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let server = hub.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(&stream));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock().unwrap()
    }

    pub fn put(&self, path: &str, bytes: impl Into<Vec<u8>>) {
        self.state().files.insert(path.to_owned(), bytes.into());
    }

    /// Where each download of a file with this ending started.
    pub fn downloads(&self, ending: &str) -> Vec<usize> {
        self.state()
            .seen
            .iter()
            .filter(|seen| seen.target.ends_with(ending))
            .map(|seen| seen.from)
            .collect()
    }

    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let field = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let seen = Seen {
            target: field("GET ")
                .and_then(|line| line.split(' ').next())
                .unwrap_or_default()
                .to_owned(),
            token: field("authorization: Bearer ").map(str::to_owned),
            from: field("range: bytes=")
                .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        };
        let Answer {
            status,
            header,
            body,
            fault,
        } = self
            .state()
            .answer(seen, field("host: ").unwrap_or_default());
        write!(
            stream,
            "HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {}\r\n{header}\r\n",
            body.len()
        )?;
        match fault {
            Some(Fault::Cut(bytes)) => stream.write_all(&body[..bytes]),
            Some(Fault::Stall(bytes)) => {
                stream.write_all(&body[..bytes])?;
                io::copy(&mut stream, &mut io::sink()).map(drop)
            }
            _ => stream.write_all(&body),
        }
    }
}

struct Answer {
    status: u16,
    header: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn answer(status: u16, header: String, body: impl Into<Vec<u8>>) -> Answer {
    Answer {
        status,
        header,
        body: body.into(),
        fault: None,
    }
}

impl HubState {
    fn answer(&mut self, seen: Seen, host: &str) -> Answer {
        self.seen.push(seen.clone());
        let target = seen.target.trim_start_matches(&format!("http://{host}"));
        let tree = format!("/api/models/{REPO}/tree/{COMMIT}?recursive=true");
        if self.token.is_some() && self.token != seen.token {
            answer(401, String::new(), "")
        } else if target == format!("/api/models/{REPO}/revision/main") {
            answer(200, String::new(), json!({"sha": COMMIT}).to_string())
        } else if let Some(cursor) = target.strip_prefix(&tree) {
            let start = cursor.trim_start_matches("&cursor=").parse().unwrap_or(0);
            let page: Value = self
                .files
                .iter()
                .skip(start)
                .take(PAGE)
                .map(|(path, bytes)| entry(path, bytes))
                .collect();
            let next = format!(
                "link: <http://{host}{tree}&cursor={}>; rel=\"next\"\r\n",
                start + PAGE
            );
            answer(
                200,
                if start + PAGE < self.files.len() {
                    next
                } else {
                    String::new()
                },
                page.to_string(),
            )
        } else if let Some(path) = target.strip_prefix(&format!("/{REPO}/resolve/{COMMIT}/")) {
            // As on the real hub, the first redirect is a bare path.
            answer(307, format!("location: /cache/{path}\r\n"), "")
        } else if let (Some(url), Some(path)) = (&self.redirect, target.strip_prefix("/cache/")) {
            answer(
                302,
                format!("location: {url}/{REPO}/resolve/{COMMIT}/{path}\r\n"),
                "",
            )
        } else if let Some(path) = target.strip_prefix("/cache/") {
            self.download(&percent_decode_str(path).decode_utf8_lossy(), seen.from)
        } else {
            answer(404, String::new(), "")
        }
    }

    fn download(&mut self, path: &str, mut from: usize) -> Answer {
        let mut bytes = self.files[path].clone();
        let (fault, length) = (self.faults.pop_front(), bytes.len());
        match fault {
            Some(Fault::Status(status)) => return answer(status, String::new(), ""),
            Some(Fault::FlipBit) => bytes[length - 1] ^= 1,
            Some(Fault::IgnoreRange) => from = 0,
            _ => {}
        }
        let range = format!(
            "content-range: bytes {from}-{}/{length}\r\n",
            length.saturating_sub(1)
        );
        let (status, header) = if from > 0 {
            (206, range)
        } else {
            (200, String::new())
        };
        Answer {
            fault,
            ..answer(status, header, &bytes[from..])
        }
    }
}

fn entry(path: &str, bytes: &[u8]) -> Value {
    let mut entry =
        json!({"type": "file", "path": path, "size": bytes.len(), "oid": "0".repeat(40)});
    if path.ends_with(".gguf") || path.ends_with(".safetensors") {
        entry["lfs"] = json!({"oid": format!("{:x}", Sha256::digest(bytes))});
    } else {
        let blob = Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes);
        entry["oid"] = format!("{:x}", blob.finalize()).into();
    }
    entry
}
