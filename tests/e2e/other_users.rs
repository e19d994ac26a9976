//! What another user of the same host can reach. Only root can play one, so without root these
//! tests check their own user's side alone.

use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_tests::hub::Hub;
use berth_tests::{Lent, Running, binary, descriptors, free_port, run, wait_for};
use nix::unistd::{User, geteuid};
use serde_json::{Value, json};

use crate::pull::model;
use crate::pulled::pull_command;
use crate::service::{activated, bind};
use crate::tiny::{self, CHAT, table};

const NOBODY: u32 = 65534;

fn as_nobody(program: &str) -> Option<Command> {
    let mut command = Command::new(program);
    command.uid(NOBODY).gid(NOBODY).current_dir("/");
    geteuid().is_root().then_some(command)
}

fn open_up(path: PathBuf, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_cached_prefix_serves_only_the_user_who_made_it() {
    let daemon = tiny::daemon();
    let messages = json!([{ "role": "user", "content": "a secret ".repeat(40) }]);
    let request = tiny::chat("a", json!({ "messages": messages }));
    let is_cached = |answer: Value| {
        answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
            > 0
    };
    let ours = || is_cached(daemon.api().post(CHAT, &request).json(200));
    assert_eq!([ours(), ours()], [false, true]);
    let Some(mut curl) = as_nobody("curl") else {
        return;
    };
    for name in ["", "run", "run/api.sock"] {
        open_up(daemon.site.path(name), 0o777);
    }
    curl.args([
        "--silent",
        "--noproxy",
        "*",
        "-d",
        &request.to_string(),
        &format!("http://berth{CHAT}"),
    ]);
    curl.arg("--unix-socket").arg(daemon.api().path);
    let mut theirs = || is_cached(serde_json::from_str(&run(&mut curl).success()).unwrap());
    assert_eq!([theirs(), theirs(), ours()], [false, true, true]);
}

#[test]
fn what_is_stored_is_closed_to_others_whatever_the_folders_mode() {
    fn open_below(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        let open = paths.filter(|path| path.metadata().unwrap().mode() & 0o077 != 0);
        open.flat_map(|path| [open_below(&path), vec![path]].concat())
            .collect()
    }
    let site = tiny::site(&table("a"));
    fs::create_dir_all(site.path("state/models")).unwrap();
    for name in ["state", "state/models"] {
        open_up(site.path(name), 0o755);
    }
    let (mut daemon, hub) = (site.start(), Hub::empty());
    hub.put("tiny-Q8_0.gguf", model(0));
    run(&mut pull_command(&daemon, &hub, "Q8_0")).success();
    tiny::answer(&daemon, "tiny");
    daemon.stop();
    assert!(fs::read_dir(daemon.site.path("state")).unwrap().count() > 1);
    assert_eq!(
        open_below(&daemon.site.path("state")),
        [""; 0].map(PathBuf::from)
    );
}

fn on_device(id: &str) -> String {
    format!(
        "policies.p.dense = [{id:?}]\n{}policy = \"p\"\n",
        table("a")
    )
}

#[test]
fn a_lender_has_one_port_and_turns_other_users_away() {
    let lent = Lent::start();
    let daemon = tiny::site(&on_device(&lent.id())).start();
    tiny::answer(&daemon, "a");
    daemon.ctl(&["unload", "a"]).success();
    let sockets = descriptors(lent.pid());
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| Vec::from_iter(row.split_whitespace()));
    let listening =
        rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])));
    assert_eq!(listening.count(), 1);

    // One who is let in is waited for, so `cat` ends only for one who is turned away.
    let Some(mut shell) = as_nobody("bash") else {
        return;
    };
    let script = format!(
        "timeout 60 cat </dev/tcp/{}",
        lent.address().replace(':', "/")
    );
    assert_eq!(run(shell.args(["-c", &script])).success(), "");
    tiny::answer(&daemon, "a");
}

/// With the options for the key and for `ssh` that the manual gives, and the real programs.
#[test]
fn the_manuals_tunnel_is_closed_at_its_near_end_and_leads_only_to_the_lent_socket() {
    let site = tiny::site("");
    let port = free_port();
    let mut lend = binary("berthd");
    lend.args([
        "lend",
        "--threads",
        "1",
        "--listen",
        &format!("127.0.0.1:{port}"),
    ]);
    let _lender = Lent::start_with(
        activated(&lend, vec![bind(&site, "lend.sock").into()]),
        port,
    );

    let at = |name| site.path(name).display().to_string();
    let manual =
        include_str!("../../docs/service.md").replace("/run/berth/lend.sock", &at("run/lend.sock"));
    let restriction = manual
        .lines()
        .find_map(|line| line.strip_suffix(" ssh-ed25519 AAAA..."))
        .unwrap();
    run(Command::new("ssh-keygen").args(["-qN", "", "-t", "ed25519", "-f", &at("key")])).success();
    fs::write(
        at("allowed"),
        format!(
            "{restriction} {}",
            fs::read_to_string(at("key.pub")).unwrap()
        ),
    )
    .unwrap();
    // As root, sshd wants this folder.
    let _ = fs::create_dir("/run/sshd");
    let server = format!(
        "ProxyCommand=/usr/sbin/sshd -i -f /dev/null -h {} -o StrictModes=no -o UsePAM=yes -o AuthorizedKeysFile={}",
        at("key"),
        at("allowed")
    );
    let (other_socket, other_port) = (
        UnixListener::bind(at("other.sock")).unwrap(),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let ssh = || {
        let mut ssh = Command::new("ssh");
        ssh.args([
            "-F",
            "/dev/null",
            "-i",
            &at("key"),
            "-o",
            &server,
            "-o",
            "BatchMode=yes",
        ]);
        ssh.args([
            "-o",
            "UserKnownHostsFile=/dev/null",
            "-o",
            "StrictHostKeyChecking=no",
            "-o",
            "ExitOnForwardFailure=yes",
        ]);
        ssh.arg(format!(
            "{}@lender",
            User::from_uid(geteuid()).unwrap().unwrap().name
        ));
        ssh
    };
    let forwards = [
        format!("{}:{}", at("to-socket"), at("other.sock")),
        format!("{}:{}", at("to-port"), other_port.local_addr().unwrap()),
        format!("{}:{}", at("far.sock"), at("run/lend.sock")),
    ];
    let _tunnel = Running(
        ssh()
            .arg("-N")
            .args(forwards.iter().flat_map(|it| ["-L", it]))
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let near = wait_for("the tunnel", || fs::metadata(at("far.sock")).ok());
    assert_eq!(near.mode() & 0o077, 0);
    for name in ["to-socket", "to-port"] {
        let mut refused = UnixStream::connect(at(name)).unwrap();
        refused
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        assert_eq!(std::io::Read::read(&mut refused, &mut [0]).unwrap(), 0);
    }
    drop(other_socket);
    let back = free_port();
    for attempt in [
        vec!["true".into()],
        vec![format!("-NR{back}:{}", at("far.sock"))],
    ] {
        assert_ne!(run(ssh().args(&attempt)).code, 0, "{attempt:?}");
    }
    assert!(TcpStream::connect(("127.0.0.1", back)).is_err());

    site.write_config(&on_device(&format!("rpc://{}", at("far.sock"))));
    tiny::answer(&site.start(), "a");
}
