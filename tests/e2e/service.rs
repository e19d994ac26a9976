//! berthd under a service manager, whose part the tests play with real sockets.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use berth_tests::{
    Lent, Response, Running, Site, Socket, binary, free_port, run, signal, wait_for,
};
use nix::sys::signal::Signal;
use nix::unistd::{Gid, Group, Uid};
use serde_json::json;

use crate::tiny::{self, CHAT, chat, keep_busy, table};

pub fn bind(site: &Site, name: &str) -> UnixListener {
    fs::create_dir_all(site.path("run")).unwrap();
    UnixListener::bind(site.path("run").join(name)).unwrap()
}

/// The command with one or two sockets as its descriptors 3 and 4, as systemd passes them.
pub fn activated(inner: &Command, sockets: Vec<OwnedFd>) -> Command {
    let mut command = Command::new("sh");
    let script = "export LISTEN_PID=$$; exec \"$@\" 3<&0 4<&1 </dev/null >/dev/null";
    command
        .args(["-c", script, "sh"])
        .arg(inner.get_program())
        .args(inner.get_args())
        .env("LISTEN_FDS", sockets.len().to_string());
    for (removed, _) in inner.get_envs() {
        command.env_remove(removed);
    }
    let mut sockets = sockets.into_iter().map(Stdio::from);
    command.stdin(sockets.next().unwrap());
    command.stdout(sockets.next().unwrap_or_else(Stdio::null));
    command
}

fn copies(sockets: &[UnixListener]) -> Vec<OwnedFd> {
    let copy = |socket: &UnixListener| socket.try_clone().unwrap().into();
    sockets.iter().map(copy).collect()
}

struct Manager(UnixDatagram);

impl Manager {
    fn watching(site: &Site, command: &mut Command) -> Self {
        let socket = UnixDatagram::bind(site.path("notify")).unwrap();
        command
            .env("NOTIFY_SOCKET", site.path("notify"))
            .env("WATCHDOG_USEC", "150000");
        Self(socket)
    }

    /// The next message, unless a second of silence comes first.
    fn hear(&self) -> Option<String> {
        let second = Some(Duration::from_secs(1));
        self.0.set_read_timeout(second).unwrap();
        let mut message = [0; 4096];
        let length = self.0.recv(&mut message).ok()?;
        Some(String::from_utf8(message[..length].into()).unwrap())
    }

    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        wait_for(text, || self.hear().filter(|heard| heard.contains(text)))
    }
}

#[test]
fn passed_sockets_are_told_apart_by_name_and_stay_out_of_children() {
    let site = tiny::site(&table("a"));
    let sockets = [bind(&site, "control.sock"), bind(&site, "api.sock")];
    let mut command = activated(&site.berthd(), copies(&sockets));
    command.env("LISTEN_FDNAMES", "one:two");
    // Without a watchdog, few messages come, and none has to be read.
    let _manager = Manager::watching(&site, &mut command);
    command.env("WATCHDOG_PID", "1");
    let mut daemon = site.start_with(command);

    tiny::answer(&daemon, "a");
    daemon.api().get(berth_api::control::STATUS).error(404);
    let worker = daemon.model("a").pid.unwrap();
    let passed = [3, 4].map(|fd| fs::read_link(format!("/proc/{}/fd/{fd}", daemon.pid())).unwrap());
    for open in fs::read_dir(format!("/proc/{worker}/fd")).unwrap() {
        let open = fs::read_link(open.unwrap().path()).unwrap_or_default();
        assert!(!passed.contains(&open), "the worker holds {open:?}");
    }
    let variables = fs::read(format!("/proc/{worker}/environ")).unwrap();
    for variable in variables.split(|&byte| byte == 0) {
        let variable = String::from_utf8_lossy(variable);
        for start in ["LISTEN_", "NOTIFY_", "WATCHDOG_"] {
            assert!(!variable.starts_with(start), "the worker has {variable}");
        }
    }

    daemon.stop();
    assert!(daemon.api().path.exists() && daemon.control().path.exists());
}

#[test]
fn a_request_that_comes_during_a_restart_waits_for_the_next_daemon() {
    let site = tiny::site(&table("a"));
    let sockets = [bind(&site, "api.sock")];
    let mut next = activated(&site.berthd(), copies(&sockets));
    let first = activated(&site.berthd(), copies(&sockets));
    let mut daemon = site.start_with(first);
    // It is accepted before the stream, and asks only after the signal.
    let mut late = UnixStream::connect(daemon.api().path).unwrap();
    let stream = keep_busy(&daemon, "a");
    let passed = fs::read_link(format!("/proc/{}/fd/3", daemon.pid())).ok();

    signal(daemon.pid(), Signal::SIGTERM);
    wait_for("berthd to let go of the socket", || {
        (fs::read_link(format!("/proc/{}/fd/3", daemon.pid())).ok() != passed).then_some(())
    });
    late.write_all(b"GET /health HTTP/1.1\r\nhost: berth\r\nconnection: close\r\n\r\n")
        .unwrap();
    Response::read(late).json(200);
    let body = chat("a", json!({})).to_string();
    let waiting = daemon.api().send("POST", CHAT, body.as_bytes());
    drop(stream);
    assert_eq!(daemon.wait(), Some(0));
    assert!(!daemon.control().path.exists(), "its own socket is removed");

    let _next = Running(next.stderr(Stdio::null()).spawn().unwrap());
    Response::read(waiting).json(200);
}

#[test]
fn a_socket_that_berthd_has_no_use_for_is_refused() {
    let site = Site::new("");
    let refusal = |socket: OwnedFd| run(&mut activated(&site.berthd(), vec![socket])).refusal();
    assert!(refusal(bind(&site, "other.sock").into()).contains("other.sock"));
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(refusal(port.into()).contains("`listen`"));
}

#[test]
fn the_manager_hears_of_readiness_the_models_and_the_stop() {
    let config = format!("[limits]\nstop = \"100s\"\n{}", table("a"));
    let site = tiny::site(&config);
    let mut command = site.berthd();
    let manager = Manager::watching(&site, &mut command);
    let mut daemon = site.start_with(command);
    assert_eq!(
        manager.wait_for("="),
        "READY=1\nSTATUS=no model is loaded\nWATCHDOG=1\n"
    );

    thread::scope(|scope| {
        scope.spawn(|| daemon.load("a"));
        manager.wait_for("STATUS=ready: a\n");
    });
    daemon.site.write_config("no such = key");
    manager.wait_for("STATUS=ready: a; the config on disk is rejected");

    signal(daemon.pid(), Signal::SIGTERM);
    assert_eq!(
        manager.wait_for("STOPPING"),
        "STOPPING=1\nEXTEND_TIMEOUT_USEC=130000000\n"
    );
    assert_eq!(daemon.wait(), Some(0));
}

#[test]
fn a_full_log_stops_nothing_and_the_dropped_lines_are_counted() {
    let site = tiny::site(&table("a"));
    let mut command = site.berthd();
    command.args(["--log", "trace"]);
    let (_unread, log) = UnixStream::pair().unwrap();
    command.stderr(OwnedFd::from(log.try_clone().unwrap()));
    let _daemon = Running(command.spawn().unwrap());
    wait_for("the socket", || {
        UnixStream::connect(site.path("run/control.sock")).ok()
    });

    log.set_nonblocking(true).unwrap();
    while (&log).write(&[b'.'; 512]).is_ok() {}
    log.set_nonblocking(false).unwrap();
    let api = Socket {
        path: site.path("run/api.sock"),
    };
    // The engine logs some hundreds of lines for a load.
    wait_for("a dropped line", || {
        api.post(CHAT, &chat("a", json!({}))).json(200);
        run(&mut site.ctl_command(&["unload", "a"])).success();
        let metrics = api.get("/metrics").text();
        let count = metrics
            .lines()
            .find_map(|line| line.strip_prefix("berth_dropped_log_lines_total "));
        (count.unwrap() != "0").then_some(())
    });
}

#[test]
fn the_log_is_on_standard_error_unless_that_is_the_journal() {
    let site = tiny::site(&table("a"));
    let mut command = site.berthd();
    command
        .env("JOURNAL_STREAM", "8:1")
        .args(["--log", "trace"]);
    let daemon = site.start_with(command);
    let messages = json!({ "messages": [{ "role": "user", "content": "swordfish" }] });
    daemon.api().post(CHAT, &chat("a", messages)).json(200);
    let log = daemon.log();
    assert!(log.contains("model=\"a\""), "{log}");
    assert!(!log.contains("swordfish"), "{log}");
}

#[test]
fn without_control_ctl_chats_and_otherwise_names_the_group() {
    let daemon = tiny::daemon();
    // The owner's own bits count first, and root is held to them without this capability.
    let close = |socket: Socket| fs::set_permissions(socket.path, Permissions::from_mode(0o060));
    let ctl = |args: &[&str]| {
        let mut command = Command::new("setpriv");
        if Uid::effective().is_root() {
            command.args(["--bounding-set=-dac_override", "--inh-caps=-dac_override"]);
        }
        let ctl = daemon.site.ctl_command(args);
        run(command.arg(ctl.get_program()).args(ctl.get_args()))
    };
    let group = Group::from_gid(Gid::effective()).unwrap().unwrap().name;
    let chat = ["chat", "a", "--max-tokens", "4", "hi"];

    close(daemon.control()).unwrap();
    assert!(!ctl(&chat).success().is_empty());
    let refused = ctl(&["unload", "a"]);
    assert_eq!(refused.code, 3);
    assert!(refused.stderr.contains(&format!("usermod -aG {group} ")));

    close(daemon.api()).unwrap();
    assert!(ctl(&chat).stderr.contains("api.sock (permission denied)"));
}

/// Plays `ssh -L`, from a loopback port to a Unix socket. Gives the port's address.
fn tunnel(site: &Site, name: &str) -> String {
    let near = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, far) = (near.local_addr().unwrap(), site.path("run").join(name));
    let carry = |near: TcpStream, far: UnixStream| {
        near.set_nodelay(true).unwrap();
        let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
        thread::spawn(move || {
            let _ = io::copy(&mut &near, &mut &far);
            far.shutdown(std::net::Shutdown::Both)
        });
    };
    thread::spawn(move || {
        for client in near.incoming() {
            carry(client.unwrap(), UnixStream::connect(&far).unwrap());
        }
    });
    address.to_string()
}

#[test]
fn a_lender_serves_one_borrower_after_another_on_a_passed_socket() {
    let site = tiny::site("");
    let port = free_port();
    let mut lend = binary("berthd");
    lend.args(["lend", "--threads", "1", "--listen"])
        .arg(format!("127.0.0.1:{port}"));
    let lend = activated(&lend, vec![bind(&site, "lend.sock").into()]);
    let _lender = Lent::start_with(lend, port);

    site.write_config(&format!(
        "[devices.far]\nid = \"rpc://{}\"\nbudget = \"1GiB\"\n\
         [policies.far]\ndense = [\"far\"]\n{}policy = \"far\"\n",
        tunnel(&site, "lend.sock"),
        table("a"),
    ));
    let daemon = site.start();
    for _ in 0..2 {
        tiny::answer(&daemon, "a");
        assert_eq!(daemon.model("a").plan.unwrap().devices[0].name, "far");
        daemon.ctl(&["unload", "a"]).success();
    }
}
