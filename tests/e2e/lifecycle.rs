//! The daemon's start and stop, its sockets, and what happens when files or workers fail.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use berth_api::ModelState;
use berth_test_models::Spec;
use berth_tests::{Daemon, Site, binary, is_alive, run, signal};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::tiny::{self, CHAT, chat, final_error, keep_busy, table};

#[test]
fn the_sockets_are_closed_to_others_and_to_a_second_daemon() {
    let mut daemon = Daemon::start("");
    let sockets = [daemon.api().path, daemon.control().path];
    for socket in &sockets {
        assert_eq!(
            fs::metadata(socket).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    assert!(
        run(&mut daemon.site.berthd())
            .refusal()
            .contains("another daemon")
    );
    daemon.api().get("/health").json(200);
    daemon.stop();
    assert!(sockets.iter().all(|socket| !socket.exists()));
}

#[test]
fn only_a_socket_that_nobody_answers_on_is_replaced() {
    let site = Site::new("");
    let path = site.path("run/control.sock");
    fs::create_dir(site.path("run")).unwrap();
    fs::write(&path, "mine").unwrap();
    assert!(
        run(&mut site.berthd())
            .refusal()
            .contains("is not a socket")
    );
    assert_eq!(fs::read_to_string(&path).unwrap(), "mine");

    fs::remove_file(&path).unwrap();
    let _listener = UnixListener::bind(&path).unwrap();
    assert!(run(&mut site.berthd()).refusal().contains("another daemon"));
    assert!(path.exists());
}

#[test]
fn sigterm_lets_a_stream_finish() {
    let mut daemon = tiny::daemon();
    let worker = daemon.load("a").pid.unwrap();
    let request = chat(
        "a",
        json!({ "max_tokens": 2000, "ignore_eos": true, "stream": true }),
    );
    let mut events = daemon.api().post(CHAT, &request).events();
    // Holding the worker still makes sure that the stream runs when the signal comes.
    signal(worker, Signal::SIGSTOP);
    signal(daemon.pid(), Signal::SIGTERM);
    daemon.wait_for_state("a", ModelState::Draining);
    assert!(
        daemon
            .api()
            .post(CHAT, &request)
            .error(503)
            .contains("stopping")
    );
    daemon.api().get("/health").error(503);
    signal(worker, Signal::SIGCONT);
    assert_eq!(
        events.by_ref().last().unwrap()["choices"][0]["finish_reason"],
        "length"
    );
    assert!(events.done);
    assert_eq!(daemon.wait(), Some(0));
    assert!(!is_alive(worker));
}

#[test]
fn a_stream_that_outlasts_the_stop_ends_in_an_error_event() {
    let mut daemon = tiny::site(&format!("limits.stop = \"200ms\"\n{}", table("a"))).start();
    let events = keep_busy(&daemon, "a");
    signal(daemon.pid(), Signal::SIGTERM);
    assert!(final_error(events).contains("berthd is stopping"));
    assert_eq!(daemon.wait(), Some(0));
}

#[test]
fn a_bad_file_is_named_with_the_cause_and_the_daemon_serves_on() {
    let cases = [
        ("missing", "missing.gguf", "does not exist"),
        ("empty", "empty.gguf", "is empty"),
        ("cut", "cut.gguf", "cut off"),
        ("page", "page.gguf", "not a GGUF"),
        ("split", "split-00002-of-00003.gguf", "shard 2 of 3"),
    ];
    let tables = cases.map(|(name, file, _)| {
        format!(
            "[models.{name}]\npath = \"{}\"\n",
            file.replace("00002", "00001")
        )
    });
    let site = tiny::site(&(table("good") + &tables.concat()));
    let whole = fs::read(site.path("tiny.gguf")).unwrap();
    fs::write(site.path("empty.gguf"), "").unwrap();
    fs::write(site.path("cut.gguf"), &whole[..whole.len() - 100]).unwrap();
    fs::write(
        site.path("page.gguf"),
        "Sign in to download this model, or go back.",
    )
    .unwrap();
    Spec {
        shards: 3,
        ..Spec::dense()
    }
    .write(site.path("split.gguf"));
    fs::remove_file(site.path("split-00002-of-00003.gguf")).unwrap();

    let daemon = site.start();
    let healthy = daemon.load("good").pid;
    for (name, file, cause) in cases {
        let by_api = daemon
            .api()
            .post(CHAT, &chat(name, json!({ "stream": true })))
            .error(500);
        for message in [
            by_api,
            daemon.ctl(&["load", name]).refusal(),
            daemon.model(name).reason.unwrap(),
        ] {
            assert!(
                message.contains(file) && message.contains(cause),
                "{message}"
            );
        }
    }
    assert_eq!(daemon.model("good").pid, healthy);
    fs::write(daemon.site.path("cut.gguf"), whole).unwrap();
    tiny::answer(&daemon, "cut");
}

#[test]
fn a_file_that_the_engine_refuses_gives_its_words_and_backs_off() {
    let daemon = tiny::daemon();
    let path = daemon.site.path("tiny.gguf");
    let good = fs::read(&path).unwrap();
    let mut broken = good.clone();
    let name = broken
        .windows(12)
        .position(|window| window == b"blk.0.attn_q")
        .unwrap();
    broken[name + 11] = b'z';
    fs::write(&path, broken).unwrap();

    let ask = || daemon.api().post(CHAT, &chat("a", json!({}))).error(500);
    let first = ask();
    assert!(
        first.contains("blk.0.attn_q") && first.contains("tiny.gguf"),
        "{first}"
    );
    assert!((0..5).any(|_| ask().contains("tried again in")));
    fs::write(&path, good).unwrap();
    tiny::answer(&daemon, "a");
}

#[test]
fn an_idle_model_is_unloaded() {
    let daemon = tiny::site(&(table("a") + "idle_unload = \"100ms\"")).start();
    let worker = daemon.load("a").pid.unwrap();
    daemon.wait_for_state("a", ModelState::Unloaded);
    assert!(!is_alive(worker));
    assert_eq!(daemon.status().host.booked, 0);
}

#[test]
fn lend_takes_only_a_loopback_address() {
    // A documentation address, which no interface has.
    let refusal = run(binary("berthd").args(["lend", "--listen", "192.0.2.1:50052"])).refusal();
    assert!(
        refusal.contains("not a loopback address") && refusal.contains("SSH"),
        "{refusal}"
    );
}
