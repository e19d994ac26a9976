//! A `berthd` on a temporary config.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use berth_api::folders::{API_SOCKET, CONTROL_SOCKET};
use berth_api::{ModelState, ModelStatus, Status};
use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::process::{Running, added_memory, children};
use crate::{Output, Socket, binary, run, signal, wait_for};

const SANDBOX: &str = "berthd-request";

/// A temporary folder with `berth.toml`, `run/` and `state/`. Relative model paths start here.
pub struct Site {
    folder: TempDir,
}

impl Site {
    pub fn new(config: &str) -> Self {
        let site = Self {
            folder: TempDir::new().unwrap(),
        };
        site.write_config(config);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces the config in one step. `run_dir` and `state_dir` are added on the first two lines.
    pub fn write_config(&self, config: &str) {
        let text = format!("run_dir = \"run\"\nstate_dir = \"state\"\n{config}");
        fs::write(self.path("berth.new"), text).unwrap();
        fs::rename(self.path("berth.new"), self.path("berth.toml")).unwrap();
    }

    pub fn berthd(&self) -> Command {
        let mut command = binary("berthd");
        command.arg("--config").arg(self.path("berth.toml"));
        command
    }

    /// A `ctl` that runs in this folder.
    pub fn ctl_command(&self, args: &[&str]) -> Command {
        let mut command = binary("ctl");
        command
            .current_dir(self.folder.path())
            .arg("--run-dir")
            .arg(self.path("run"))
            .args(args);
        command
    }

    pub fn start(self) -> Daemon {
        let command = self.berthd();
        self.start_with(command)
    }

    /// Starts a changed [`Site::berthd`], and waits until it answers.
    pub fn start_with(self, mut command: Command) -> Daemon {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        let process = Running(command.stderr(log).spawn().unwrap());
        let mut daemon = Daemon {
            process,
            site: self,
        };
        daemon.wait_until_listening();
        daemon
    }
}

pub struct Daemon {
    process: Running,
    pub site: Site,
}

impl Daemon {
    pub fn start(config: &str) -> Self {
        Site::new(config).start()
    }

    fn wait_until_listening(&mut self) {
        wait_for("berthd to listen", || {
            assert_eq!(self.process.0.try_wait().unwrap(), None, "berthd ended");
            UnixStream::connect(self.control().path).ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// Its children, but for the short jobs.
    pub fn workers(&self) -> Vec<u32> {
        children(self.pid(), "berthd-worker")
    }

    pub fn fork_servers(&self) -> impl Iterator<Item = u32> {
        let workers = self.workers().into_iter();
        workers.flat_map(|worker| children(worker, "berthd-forks"))
    }

    /// The processes in which requests are being prepared or answered.
    pub fn sandboxes(&self) -> Vec<u32> {
        let servers = self.fork_servers();
        servers
            .flat_map(|server| children(server, SANDBOX))
            .collect()
    }

    /// The bytes that the sandboxes have allocated.
    pub fn sandbox_memory(&self) -> u64 {
        let of = |server| {
            children(server, SANDBOX)
                .into_iter()
                .map(move |it| added_memory(server, it))
        };
        self.fork_servers().flat_map(of).sum()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.site.path("log")).unwrap()).into_owned()
    }

    pub fn api(&self) -> Socket {
        Socket {
            path: self.site.path("run").join(API_SOCKET),
        }
    }

    pub fn control(&self) -> Socket {
        Socket {
            path: self.site.path("run").join(CONTROL_SOCKET),
        }
    }

    pub fn ctl(&self, args: &[&str]) -> Output {
        run(&mut self.site.ctl_command(args))
    }

    /// What `ctl --json` prints for a command that must succeed.
    #[track_caller]
    pub fn ctl_json<T: DeserializeOwned>(&self, args: &[&str]) -> T {
        serde_json::from_str(&self.ctl(&[&["--json"], args].concat()).success()).unwrap()
    }

    pub fn status(&self) -> Status {
        self.ctl_json(&["status"])
    }

    #[track_caller]
    pub fn model(&self, name: &str) -> ModelStatus {
        let mut models = self.status().models.into_iter();
        models
            .find(|model| model.name == name)
            .expect("status lists the model")
    }

    /// Loads a model by name or path, which must succeed.
    #[track_caller]
    pub fn load(&self, model: &str) -> ModelStatus {
        self.ctl_json(&["load", model])
    }

    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: ModelState) -> ModelStatus {
        wait_for(&format!("{name} to be {state}"), || {
            Some(self.model(name)).filter(|model| model.state == state)
        })
    }

    /// Waits for the daemon to end. Gives its exit code, or `None` if a signal ended it.
    pub fn wait(&mut self) -> Option<i32> {
        wait_for("berthd to end", || self.process.0.try_wait().unwrap()).code()
    }

    /// Stops the daemon with SIGTERM, which must go well.
    pub fn stop(&mut self) {
        signal(self.pid(), Signal::SIGTERM);
        assert_eq!(self.wait(), Some(0));
    }

    /// Starts a daemon that has ended again, in the same folder.
    pub fn start_again(&mut self) {
        let log = File::options()
            .append(true)
            .open(self.site.path("log"))
            .unwrap();
        self.process = Running(self.site.berthd().stderr(log).spawn().unwrap());
        self.wait_until_listening();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- berthd's log ---\n{}", self.log());
        }
    }
}
