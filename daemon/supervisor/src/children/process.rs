//! A child process: this executable again, with a socket pair for its standard input.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use axum::body::Bytes;
use berth_protocol::Job;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{ChildStderr, Command};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::level_filters::LevelFilter;

use super::last_words::{describe, without_build_paths};

/// How long a child that should be ending may take before it is killed.
pub const EXIT_WAIT: Duration = Duration::from_secs(10);
/// A child that has not ended by then is held in the kernel. Freeing much locked memory is slow too.
pub const STUCK_AFTER: Duration = Duration::from_secs(60);

const TUNABLES: &str = "GLIBC_TUNABLES";

pub struct Child {
    process: tokio::process::Child,
    incoming: Split<BufReader<OwnedReadHalf>>,
    outgoing: mpsc::UnboundedSender<Bytes>,
    last_error: JoinHandle<String>,
    lent: Vec<String>,
}

impl Child {
    /// `model` marks the child's lines in the log.
    pub fn spawn(job: &Job, model: Option<&str>) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (incoming, writer) = UnixStream::from_std(ours)?.into_split();

        // OpenMP's default spins for milliseconds at each barrier, which makes a step dozens of times
        // slower as soon as another program takes one of the cores. But threads that take turns with
        // a GPU must stay awake through its part, which may be a millisecond.
        let spins = match job {
            Job::Serve(load) if load.placement.shares_layers_with_gpu() => "50000",
            _ => "4000",
        };
        // This link leads to the running executable even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("berthd")
            .args(["--log", &LevelFilter::current().to_string(), "child"])
            // A backtrace would bury the cause of an abort, and ggml starts a debugger for it.
            .env("GGML_NO_BACKTRACE", "1")
            .env("RUST_BACKTRACE", "0")
            .env(
                "GOMP_SPINCOUNT",
                std::env::var_os("GOMP_SPINCOUNT").unwrap_or(spins.into()),
            )
            // Only a pull needs it, and gets it in its job.
            .env_remove("HF_TOKEN")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            // Ctrl-C must reach only the supervisor, which drains first.
            .process_group(0)
            .kill_on_drop(true);
        for variable in crate::service::VARIABLES {
            command.env_remove(variable);
        }
        if matches!(job, Job::Serve(_)) {
            command.env(TUNABLES, with_huge_pages(std::env::var_os(TUNABLES)));
        }
        let mut process = command.spawn()?;
        let stderr = process.stderr.take().expect("standard error is piped");

        let (outgoing, lines) = mpsc::unbounded_channel();
        tokio::spawn(write_lines(writer, lines));
        let child = Self {
            process,
            incoming: BufReader::new(incoming).split(b'\n'),
            outgoing,
            last_error: tokio::spawn(relay_log(stderr, model.map(str::to_owned))),
            lent: job.lent_devices(),
        };
        child.send(job)?;
        Ok(child)
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.id()
    }

    /// Never waits for the child. That it has ended shows in [`Child::receive`].
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.send_line(line.into());
        Ok(())
    }

    pub fn send_line(&self, line: Bytes) {
        let _ = self.outgoing.send(line);
    }

    /// The next message, or `None` once the child is of no more use. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let line = self.incoming.next_segment().await.ok()??;
        // The error's text could quote an answer, which must stay out of the log.
        serde_json::from_slice(&line)
            .inspect_err(|error| tracing::error!(kind = ?error.classify(), "a child sent an unreadable message"))
            .ok()
    }

    pub fn kill(&mut self) {
        // It fails only where the child has ended already.
        let _ = self.process.start_kill();
    }

    /// Closes the socket and waits until the child's memory is free. Says how it ended, in words
    /// that follow its name.
    pub async fn reap(self) -> String {
        let Self {
            mut process,
            incoming,
            outgoing,
            last_error,
            lent,
        } = self;
        drop((incoming, outgoing));
        if timeout(EXIT_WAIT, process.wait()).await.is_err() {
            let _ = process.start_kill();
        }
        let status = process.wait().await;
        let error = timeout(Duration::from_secs(1), last_error).await;
        let error = error.ok().and_then(Result::ok).unwrap_or_default();
        status.map_or_else(
            |error| format!("was lost ({error})"),
            |status| describe(status, &error, &lent),
        )
    }
}

/// The engine clears its whole KV cache as it loads, which in small pages is mostly page faults.
/// This has malloc ask for transparent huge pages. The operator's own tunables come last, and win.
fn with_huge_pages(given: Option<OsString>) -> OsString {
    let mut tunables = OsString::from("glibc.malloc.hugetlb=1");
    tunables.extend(given.into_iter().flat_map(|given| [":".into(), given]));
    tunables
}

async fn write_lines(mut socket: OwnedWriteHalf, mut lines: mpsc::UnboundedReceiver<Bytes>) {
    while let Some(line) = lines.recv().await {
        if socket.write_all(&line).await.is_err() {
            break;
        }
    }
}

/// Copies the child's log into ours until it ends, and gives its last lines of error.
async fn relay_log(stderr: ChildStderr, model: Option<String>) -> String {
    const KEPT_LINES: usize = 3;
    let about = model
        .as_ref()
        .map(|name| format!("{name}: "))
        .unwrap_or_default();
    let mut errors = VecDeque::new();
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = without_build_paths(&String::from_utf8_lossy(&line));
        let line = line.trim();
        match line.split_once(' ').unwrap_or((line, "")) {
            ("" | "TRACE" | "DEBUG" | "INFO" | "WARN" | "ERROR", "") => {}
            ("TRACE" | "DEBUG", text) => tracing::debug!(model, "{about}{text}"),
            ("INFO", text) => tracing::info!(model, "{about}{text}"),
            ("WARN", text) => tracing::warn!(model, "{about}{text}"),
            // Aborts and panics write past the logger, without a level.
            _ => {
                let text = line.strip_prefix("ERROR ").unwrap_or(line);
                tracing::error!(model, "{about}{text}");
                if errors.len() == KEPT_LINES {
                    errors.pop_front();
                }
                errors.push_back(text.to_owned());
            }
        }
    }
    Vec::from(errors).join("; ")
}
