//! A daemon with generated models, and requests for them.

use berth_test_models::Spec;
use berth_tests::{Daemon, Events, Site};
use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

/// A small dense model, with a context so long that no test waits for it to fill.
pub fn spec() -> Spec {
    Spec {
        layers: 1,
        context: 131_072,
        ..Spec::dense()
    }
}

/// The table of a model whose file is `tiny.gguf`. More of its keys may follow.
pub fn table(name: &str) -> String {
    format!("[models.{name}]\npath = \"tiny.gguf\"\nthreads = 1\ncontext = \"max\"\n")
}

/// A folder with this config and `tiny.gguf`.
pub fn site(config: &str) -> Site {
    let site = Site::new(config);
    spec().write(site.path("tiny.gguf"));
    site
}

/// A daemon with one model, `a`.
pub fn daemon() -> Daemon {
    site(&table("a")).start()
}

/// A short, greedy chat request, with `extra` fields added or replaced.
pub fn chat(model: &str, extra: Value) -> Value {
    let mut request = json!({
        "model": model,
        "messages": [{ "role": "user", "content": "hi" }],
        "max_tokens": 8,
        "temperature": 0,
    });
    request
        .as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn answer(daemon: &Daemon, model: &str) -> Value {
    daemon.api().post(CHAT, &chat(model, json!({}))).json(200)
}

/// A request that runs for as long as the test wants it to.
pub fn endless(model: &str, stream: bool) -> Value {
    chat(
        model,
        json!({ "max_tokens": 60_000, "ignore_eos": true, "stream": stream }),
    )
}

/// An endless stream that has begun to bring text.
#[track_caller]
pub fn keep_busy(daemon: &Daemon, model: &str) -> Events {
    let mut events = daemon.api().post(CHAT, &endless(model, true)).events();
    assert!(events.nth(1).unwrap()["choices"][0]["delta"]["content"].is_string());
    events
}

/// The message of the error event that a stream must end in.
#[track_caller]
pub fn final_error(mut events: Events) -> String {
    let last = events.by_ref().last().unwrap();
    assert!(!events.done);
    last["error"]["message"]
        .as_str()
        .expect("an error event")
        .to_owned()
}
