//! Running the binaries, and looking at processes from outside.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Long enough for a busy CI machine. A passing test never waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// A command for `berthd` or `ctl`, free of the settings of whoever runs the tests.
pub fn binary(name: &str) -> Command {
    // A test lies in `deps`, below the binaries, and the benchmark beside them.
    let own = env::current_exe().unwrap();
    let mut folders = own.ancestors().skip(1);
    let folder = folders.find(|folder| !folder.ends_with("deps"));
    let path = folder.unwrap().join(name);
    assert!(
        path.exists(),
        "{} is missing: build before testing",
        path.display()
    );
    let mut command = Command::new(path);
    for (key, _) in env::vars_os() {
        if key.as_encoded_bytes().starts_with(b"BERTH_") {
            command.env_remove(key);
        }
    }
    // Cargo sets this for tests, and would hide binaries that cannot find their libraries.
    command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::null());
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.stdout
    }

    /// The message of a command that must have been refused.
    #[track_caller]
    pub fn refusal(self) -> String {
        assert_eq!(self.code, 1, "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    Output {
        code: output.status.code().expect("it ended by a signal"),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// A process that ends with the test that started it.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only where it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Polls until `look` finds what it looks for. The pauses are short beside the whole wait, so that a
/// benchmark can time it.
#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, look)
}

#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        let (shortest, longest) = (Duration::from_millis(1), Duration::from_millis(20));
        thread::sleep((start.elapsed() / 50).clamp(shortest, longest));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

fn status_field(process: &str, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.to_owned())
}

pub fn is_alive(pid: u32) -> bool {
    status_field(&pid.to_string(), "State").is_some_and(|state| state != "Z")
}

/// The bytes that the kernel holds locked for a process: none once it has ended.
pub fn vm_lck(pid: u32) -> u64 {
    status_field(&pid.to_string(), "VmLck").map_or(0, |kib| kib.parse::<u64>().unwrap() << 10)
}

/// The most bytes that a running process has had in RAM, mapped files included.
pub fn peak_memory(pid: u32) -> u64 {
    let kib = status_field(&pid.to_string(), "VmHWM").expect("a running process");
    kib.parse::<u64>().unwrap() << 10
}

/// The bytes of a running process that no file backs.
pub fn heap_memory(pid: u32) -> u64 {
    let kib = status_field(&pid.to_string(), "RssAnon").expect("a running process");
    kib.parse::<u64>().unwrap() << 10
}

/// What a child has beyond the parent that it is a copy of. Nothing once it has ended.
pub(crate) fn added_memory(parent: u32, child: u32) -> u64 {
    let kib = |pid: u32| {
        status_field(&pid.to_string(), "RssAnon")?
            .parse::<u64>()
            .ok()
    };
    kib(child)
        .unwrap_or(0)
        .saturating_sub(kib(parent).unwrap_or(0))
        << 10
}

/// What a process has open, as in `socket:[1234]`.
pub fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let targets = entries.filter_map(|entry| entry.ok()?.path().read_link().ok());
    targets.map(|it| it.display().to_string()).collect()
}

/// A process's children that have this name, ended or not.
pub(crate) fn children(parent: u32, name: &str) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid: &u32| {
        let field = |field| status_field(&pid.to_string(), field);
        field("PPid") == Some(parent.to_string()) && field("Name").is_some_and(|it| it == name)
    })
    .collect()
}

/// Whether a process that the test starts may lock this many bytes.
pub fn can_lock(bytes: u64) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let capabilities = u64::from_str_radix(&status_field("self", "CapEff").unwrap(), 16).unwrap();
    // The capability counts only in the first user namespace, which maps every id.
    let first_namespace = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.contains(&u32::MAX.to_string()));
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap();
    (capabilities & CAP_IPC_LOCK != 0 && first_namespace) || hard_limit >= bytes
}
