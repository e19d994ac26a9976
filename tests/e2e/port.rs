//! The TCP port and its keys.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use berth_tests::{Daemon, free_port, run, wait_for};
use serde_json::{Value, json};

use crate::tiny::{self, CHAT};

fn config(address: &str) -> String {
    format!(
        "listen = \"{address}\"\napi_key_file = \"keys\"\n{}",
        tiny::table("a")
    )
}

fn daemon(port: u16, keys: &str) -> Daemon {
    let site = tiny::site(&config(&format!("127.0.0.1:{port}")));
    fs::write(site.path("keys"), keys).unwrap();
    let daemon = site.start();
    daemon.status();
    daemon
}

/// The head and the body.
fn curl(port: u16, route: &str, options: &[&str]) -> String {
    let url = format!("http://127.0.0.1:{port}{route}");
    let mut command = Command::new("curl");
    run(command
        .args(["--silent", "--include", "--noproxy", "*", &url])
        .args(options))
    .success()
}

fn status(port: u16, route: &str, header: &str) -> u16 {
    curl(port, route, &["-H", header])
        .split(' ')
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn only_a_key_opens_the_port_and_only_for_inference() {
    let port = free_port();
    let daemon = daemon(
        port,
        "\u{feff}first-secret\r\n\r\n# the indexer\r\n  second-secret \r\n",
    );
    for (header, expected) in [
        ("Authorization: Bearer first-secret", 200),
        ("authorization: bearer  second-secret", 200),
        ("x-api-key: second-secret", 200),
        ("Authorization: Bearer first-secre", 401),
        ("Authorization: Basic first-secret", 401),
        ("x-api-key: # the indexer", 401),
        ("x-api-key;", 401),
        ("Accept: */*", 401),
    ] {
        for route in ["/v1/models", "/health", "/metrics"] {
            assert_eq!(status(port, route, header), expected, "{route} {header}");
        }
    }
    let (key, chat) = (
        "x-api-key: first-secret",
        tiny::chat("a", json!({})).to_string(),
    );
    assert!(curl(port, CHAT, &["-d", &chat]).contains("`api_key_file`"));
    assert!(daemon.model("a").pid.is_none());
    assert!(curl(port, CHAT, &["-H", key, "-d", &chat]).contains("finish_reason"));
    assert_eq!(daemon.control().get(berth_api::control::STATUS).status, 200);
    assert_eq!(status(port, berth_api::control::STATUS, key), 404);
    assert!(!daemon.log().contains("secret"));
}

#[test]
fn a_browser_may_ask_first_and_still_needs_the_key() {
    let port = free_port();
    let _daemon = daemon(port, "secret");
    let asking = "Access-Control-Request-Headers: authorization";
    let allowed = curl(port, CHAT, &["-X", "OPTIONS", "-H", asking]);
    assert!(
        allowed.contains("access-control-allow-origin: *"),
        "{allowed}"
    );
    assert!(allowed.contains("access-control-allow-headers: authorization"));
    assert_eq!(status(port, "/v1/models", asking), 401);
}

#[test]
fn the_address_and_the_keys_follow_the_config() {
    let (first, second) = (free_port(), free_port());
    let daemon = daemon(first, "old");
    fs::write(daemon.site.path("keys"), "new").unwrap();
    wait_for("the new key", || {
        (status(first, "/health", "x-api-key: new") == 200).then_some(())
    });
    assert_eq!(status(first, "/health", "x-api-key: old"), 401);

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    daemon
        .site
        .write_config(&config(&taken.local_addr().unwrap().to_string()));
    assert!(
        daemon
            .ctl(&["reload"])
            .refusal()
            .contains("Set another `listen`")
    );
    assert_eq!(status(first, "/health", "x-api-key: new"), 200);

    daemon
        .site
        .write_config(&config(&format!("localhost:{second}")));
    daemon.ctl(&["reload"]).success();
    assert_eq!(status(second, "/health", "x-api-key: new"), 200);
    assert!(TcpStream::connect(("127.0.0.1", first)).is_err());

    daemon.site.write_config(&tiny::table("a"));
    daemon.ctl(&["reload"]).success();
    assert!(TcpStream::connect(("127.0.0.1", second)).is_err());
}

#[test]
fn no_port_opens_without_a_key() {
    let site = tiny::site("listen = \"127.0.0.1:8080\"");
    let problem = || run(site.berthd().arg("check")).refusal();
    assert!(problem().contains("berth.toml:3: listen: any local user"));
    site.write_config(&config("127.0.0.1:8080"));
    assert!(problem().contains("api_key_file: cannot read"));
    fs::write(site.path("keys"), "# none yet\n \n").unwrap();
    assert!(problem().contains("holds no key"));
    fs::write(site.path("keys"), "key = secret").unwrap();
    assert!(problem().contains("keys:1: write one key a line") && !problem().contains("secret"));
    site.write_config(&config("8080"));
    assert!(problem().contains("give an IP address and a port"));
}

#[test]
fn a_cached_prefix_serves_only_the_key_that_made_it() {
    let port = free_port();
    let daemon = daemon(port, "first\nsecond");
    let messages = json!([{ "role": "user", "content": "a secret ".repeat(40) }]);
    let request = tiny::chat("a", json!({ "messages": messages }));
    let cached = |answer: Value| {
        answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
    };
    let with_key = |key| {
        let reply = curl(
            port,
            CHAT,
            &[
                "-H",
                &format!("x-api-key: {key}"),
                "-d",
                &request.to_string(),
            ],
        );
        cached(serde_json::from_str(reply.lines().last().unwrap()).unwrap()) > 0
    };
    assert_eq!(
        ["first", "second", "first", "second"].map(with_key),
        [false, false, true, true]
    );
    assert_eq!(cached(daemon.api().post(CHAT, &request).json(200)), 0);
}
