//! Starts either server on one model, with the same threads, context and parallelism.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use berth_api::ModelStatus;
use berth_tests::{
    Daemon, Running, Socket, heap_memory, peak_memory, signal, wait_for, wait_within,
};
use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::Result;
use crate::model::Model;

pub const MODEL_NAME: &str = "bench";
pub const PARALLEL: usize = 4;
const LONGEST_LOAD: Duration = Duration::from_secs(600);

pub const ON_THE_HOST: &str = "policies.bench = { dense = [\"host\"], hot = [] }";

pub trait Server {
    fn socket(&self) -> Socket;
    fn peak_memory(&self) -> u64;
    /// Waits until its memory is free again. Returns its log.
    fn stop(&mut self) -> String;
}

pub struct Berth(Daemon);

impl Berth {
    /// `config` is lines of dotted keys, which must make the policy `bench`.
    pub fn start(model: &Model, threads: impl Into<Option<u32>>, config: &str) -> Self {
        let (path, context) = (json!(model.path), model.context);
        let threads = threads.into().map(|count| format!("\nthreads = {count}"));
        let keys = format!(
            "path = {path}\npolicy = \"bench\"\ncontext = {context}\nparallel = {PARALLEL}{}",
            threads.unwrap_or_default()
        );
        let line = |key| format!("\nmodels.{MODEL_NAME}.{key}");
        let keys: String = keys.lines().map(line).collect();
        let daemon = Daemon::start(&format!("{config}{keys}\n"));
        daemon.load(MODEL_NAME);
        Self(daemon)
    }

    pub fn status(&self) -> ModelStatus {
        self.0.model(MODEL_NAME)
    }

    /// Experts are pinned after the load and after each request, while the model is idle.
    pub fn wait_for_pins(&self) {
        let mut earlier = None;
        while earlier.replace(self.status().pinned) != earlier {
            std::thread::sleep(Duration::from_millis(600));
        }
    }
}

impl Server for Berth {
    fn socket(&self) -> Socket {
        self.0.api()
    }

    fn peak_memory(&self) -> u64 {
        // What a fork server has mapped, the worker has too.
        let fork_servers: u64 = self.0.fork_servers().map(heap_memory).sum();
        peak_memory(self.0.pid()) + peak_memory(self.status().pid.expect("a worker")) + fork_servers
    }

    fn stop(&mut self) -> String {
        self.0.stop();
        self.0.log()
    }
}

pub struct Peer {
    process: Running,
    folder: TempDir,
}

impl Peer {
    /// `settings` is more arguments, with spaces between them.
    pub fn start(program: &Path, model: &Model, threads: u32, settings: &str) -> Result<Self> {
        let folder = TempDir::new()?;
        let log = File::create(folder.path().join("log"))?;
        // Its trial fit, its warm-up and its copies of old prompts would cost it time and memory.
        let common = format!(
            "--threads {threads} --ctx-size {} --parallel {PARALLEL} \
             --fit off --no-warmup --cache-ram 0 --offline",
            model.context
        );
        let mut command = Command::new(program);
        command.arg("--model").arg(&model.path);
        command.arg("--host").arg(folder.path().join("api.sock"));
        command.args(common.split(' ').chain(settings.split_whitespace()));
        command.stdin(Stdio::null()).stdout(log.try_clone()?);
        let child = (command.stderr(log).spawn())
            .map_err(|error| format!("cannot run {}: {error}", program.display()))?;
        // If memory runs out, the kernel should end this process and no bystander.
        fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000")?;

        let mut peer = Self {
            process: Running(child),
            folder,
        };
        let socket = peer.socket();
        let ended = wait_within(LONGEST_LOAD, "the peer to load", || {
            let ended = peer.process.0.try_wait().unwrap();
            let is_ready =
                || UnixStream::connect(&socket.path).is_ok() && socket.get("/health").status == 200;
            (ended.is_some() || is_ready()).then_some(ended)
        });
        match ended {
            None => Ok(peer),
            Some(status) => {
                Err(format!("the peer ended ({status}):\n{}", peer.last_words()).into())
            }
        }
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into_owned()
    }

    fn last_words(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}

impl Server for Peer {
    fn socket(&self) -> Socket {
        let path = self.folder.path().join("api.sock");
        Socket { path }
    }

    fn peak_memory(&self) -> u64 {
        peak_memory(self.process.0.id())
    }

    fn stop(&mut self) -> String {
        signal(self.process.0.id(), Signal::SIGTERM);
        wait_for("the peer to end", || self.process.0.try_wait().unwrap());
        self.log()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the end of the peer's log ---\n{}", self.last_words());
        }
    }
}
