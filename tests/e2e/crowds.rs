//! Many clients, slow clients and large bodies.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use berth_tests::{Daemon, MIB, Response, wait_for};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::tiny::{self, CHAT};

fn connect(daemon: &Daemon, sending: &[u8]) -> UnixStream {
    let mut stream = UnixStream::connect(daemon.api().path).unwrap();
    stream.write_all(sending).unwrap();
    stream
}

fn head(length: u64) -> Vec<u8> {
    format!("POST {CHAT} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n").into()
}

#[test]
fn each_of_256_clients_gets_an_answer_or_a_429_and_status_answers_meanwhile() {
    let daemon = tiny::site(&format!(
        "limits.queue = 101\n{}parallel = 1",
        tiny::table("a")
    ))
    .start();
    let (busy, refused) = (tiny::keep_busy(&daemon, "a"), AtomicUsize::new(0));
    let ask = || {
        let response = daemon.api().post(CHAT, &tiny::chat("a", json!({})));
        if response.status == 429 {
            assert!(response.error(429).contains("limits.queue"));
            refused.fetch_add(1, Ordering::Relaxed);
            return None;
        }
        Some(response.json(200)["usage"]["completion_tokens"].clone())
    };
    let answers: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> = (0..256).map(|_| scope.spawn(ask)).collect();
        wait_for("the queue to overflow", || {
            (refused.load(Ordering::Relaxed) == 156).then_some(())
        });
        assert_eq!(daemon.model("a").active, 101);
        drop(busy);
        clients
            .into_iter()
            .filter_map(|client| client.join().unwrap())
            .collect()
    });
    assert_eq!(answers, vec![json!(8); 100]);
}

#[test]
fn past_the_limit_on_connections_comes_a_429_and_ctl_still_gets_through() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let daemon = tiny::daemon();
    let idle: Vec<_> = (0..1024).map(|_| connect(&daemon, b"")).collect();
    assert!(
        daemon
            .api()
            .get("/health")
            .error(429)
            .contains("1024 connections")
    );
    daemon.load("a");
    drop(idle);
    wait_for("a place", || {
        (daemon.api().get("/health").status == 200).then_some(())
    });
}

#[test]
fn bodies_that_wait_take_bounded_memory() {
    let daemon = tiny::daemon();
    let nearly_all = [head(8 * MIB), vec![b' '; 8 * MIB as usize - 1]].concat();
    let unfinished: Vec<_> = (0..24).map(|_| connect(&daemon, &nearly_all)).collect();
    let large = || daemon.api().post_bytes(CHAT, &vec![b' '; 7 * MIB as usize]);
    assert!(large().error(429).contains("MiB are waiting"));
    tiny::answer(&daemon, "a");
    drop(unfinished);
    wait_for("room for a body", || (large().status == 400).then_some(()));
}

#[test]
fn a_client_that_is_too_slow_loses_its_connection() {
    let limits = "limits = { slow_request = \"1s\", slow_reader = \"1s\" }";
    let daemon = tiny::site(&format!("{limits}\n{}", tiny::table("a"))).start();
    let mut half_a_head = connect(&daemon, b"POST /v1/chat");
    let half_a_body = connect(&daemon, &[&head(100)[..], b"{"].concat());
    assert!(
        Response::read(half_a_body)
            .error(408)
            .contains("limits.slow_request")
    );
    assert_eq!(half_a_head.read(&mut [0]).unwrap(), 0);

    daemon.load("a");
    let mut unread = daemon.api().send(
        "POST",
        CHAT,
        tiny::endless("a", true).to_string().as_bytes(),
    );
    wait_for("its request to begin and end", || {
        Some(daemon.model("a")).filter(|model| model.tokens > 0 && model.active == 0)
    });
    let mut received = Vec::new();
    unread.read_to_end(&mut received).unwrap();
    let received = String::from_utf8_lossy(&received);
    assert!(received.contains("delta") && !received.contains("[DONE]"));
}
