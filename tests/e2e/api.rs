//! The HTTP API, as a client meets it.

use berth_api::ModelState;
use berth_api::control;
use berth_tests::{Daemon, MIB, SMOLLM2, real_model, wait_for};
use serde_json::{Value, json};

use crate::tiny::{self, CHAT, COMPLETIONS, chat, endless, keep_busy};

/// The values at `pointer` in each event, with lists joined.
fn gather(events: &[Value], pointer: &str) -> Vec<Value> {
    let found = events
        .iter()
        .filter_map(|event| event.pointer(pointer))
        .filter(|value| !value.is_null());
    found
        .flat_map(|value| {
            value
                .as_array()
                .cloned()
                .unwrap_or_else(|| vec![value.clone()])
        })
        .collect()
}

fn text(events: &[Value], pointer: &str) -> String {
    gather(events, pointer)
        .iter()
        .map(|piece| piece.as_str().unwrap())
        .collect()
}

#[test]
fn a_streamed_chat_equals_the_whole_one() {
    let daemon = tiny::daemon();
    let mut request = chat(
        "a",
        json!({ "max_tokens": 24, "logprobs": true, "top_logprobs": 3 }),
    );
    let whole = daemon.api().post(CHAT, &request).json(200);
    let choice = &whole["choices"][0];
    assert_eq!(
        (&whole["object"], &whole["model"]),
        (&json!("chat.completion"), &json!("a"))
    );
    assert_eq!(choice["finish_reason"], "length");
    // The template's 4 tokens for a message and 11 for the opening, "user" and "hi".
    assert_eq!(
        (
            &whole["usage"]["prompt_tokens"],
            &whole["usage"]["total_tokens"]
        ),
        (&json!(21), &json!(45))
    );
    let tokens = choice["logprobs"]["content"].as_array().unwrap();
    assert_eq!(tokens.len(), 24);
    for token in tokens {
        assert_eq!(token["top_logprobs"].as_array().unwrap().len(), 3);
        assert_eq!(token["top_logprobs"][0]["bytes"], token["bytes"]);
    }

    request["stream"] = json!(true);
    request["stream_options"] = json!({ "include_usage": true });
    let mut stream = daemon.api().post(CHAT, &request).events();
    let events: Vec<_> = stream.by_ref().collect();
    assert!(stream.done);
    assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
    assert!(
        events
            .iter()
            .all(|event| event["id"] == events[0]["id"]
                && event["object"] == "chat.completion.chunk")
    );
    assert_eq!(
        text(&events, "/choices/0/delta/content"),
        choice["message"]["content"]
    );
    assert_eq!(gather(&events, "/choices/0/finish_reason"), ["length"]);
    assert_eq!(
        gather(&gather(&events, "/choices/0/logprobs/content"), "/bytes"),
        gather(tokens, "/bytes")
    );
    assert_eq!(events.last().unwrap()["usage"]["total_tokens"], 45);
}

#[test]
fn a_completion_honours_its_sampling_fields() {
    let daemon = tiny::daemon();
    let complete = |extra: Value| {
        let mut request = json!({ "model": "a", "prompt": "abc" });
        request
            .as_object_mut()
            .unwrap()
            .extend(extra.as_object().unwrap().clone());
        daemon.api().post(COMPLETIONS, &request).json(200)["choices"][0].clone()
    };
    let only_x = json!({ "120": 100 });
    let forced = complete(json!({ "logit_bias": only_x, "logprobs": 1 }));
    assert_eq!(forced["text"], "x".repeat(16));
    assert_eq!(
        forced["logprobs"]["text_offset"],
        json!((0..16).collect::<Vec<_>>())
    );
    let stopped = complete(json!({ "logit_bias": only_x, "stop": "xxx" }));
    assert_eq!(
        (&stopped["text"], &stopped["finish_reason"]),
        (&json!(""), &json!("stop"))
    );

    let seeded = |seed| {
        complete(json!({ "temperature": 2, "top_k": 0, "seed": seed, "ignore_eos": true }))["text"]
            .clone()
    };
    assert_eq!(seeded(1), seeded(1));
    assert_ne!(seeded(1), seeded(2));
    let greedy = complete(json!({ "temperature": 0 }));
    assert_eq!(complete(json!({ "temperature": 2, "top_k": 1 })), greedy);
    assert_eq!(
        complete(json!({ "temperature": 0, "prompt": [97, 98, 99] })),
        greedy
    );
}

#[test]
fn smollm2_answers_and_stops_by_itself() {
    let path = real_model(SMOLLM2, "Q8_0");
    let daemon = Daemon::start(&format!(
        "[models.smol]\npath = {path:?}\nthreads = 1\ncontext = 512"
    ));
    let question = json!([{ "role": "user", "content": "What is the capital of France?" }]);
    let request = chat("smol", json!({ "messages": question, "max_tokens": 200 }));
    let choice = daemon.api().post(CHAT, &request).json(200)["choices"][0].clone();
    assert!(
        choice["message"]["content"]
            .as_str()
            .unwrap()
            .contains("Paris"),
        "{choice}"
    );
    assert_eq!(choice["finish_reason"], "stop");
    assert!(!daemon.log().contains("France"));
}

#[test]
fn refusals_come_before_any_stream() {
    let daemon = tiny::site(&tiny::table("a").replace("\"max\"", "256")).start();
    let api = daemon.api();
    let long = json!([{ "role": "user", "content": "a".repeat(1000) }]);
    let error = api
        .post(
            CHAT,
            &chat("a", json!({ "messages": long, "stream": true })),
        )
        .json(400)["error"]
        .clone();
    assert_eq!(
        (&error["type"], &error["code"]),
        (
            &json!("invalid_request_error"),
            &json!("context_length_exceeded")
        )
    );
    let message = error["message"].as_str().unwrap();
    assert!(
        message.contains("1019") && message.contains("256"),
        "{message}"
    );

    assert_eq!(
        api.post(CHAT, &chat("a", json!({ "n": 0, "stream": true })))
            .json(400)["error"]["param"],
        "n"
    );
    api.post(
        COMPLETIONS,
        &json!({ "model": "a", "prompt": [999_999], "stream": true }),
    )
    .error(400);
    assert!(
        api.post_bytes(CHAT, b"{\"model\": ")
            .error(400)
            .contains("JSON")
    );
    assert!(
        api.post_bytes(CHAT, &vec![b' '; 50 * MIB as usize])
            .error(413)
            .contains("8.0 MiB")
    );
    api.get(CHAT).error(405);
    tiny::answer(&daemon, "a");
}

#[test]
fn the_api_socket_takes_no_paths_and_no_orders() {
    let daemon = tiny::daemon();
    let api = daemon.api();
    assert_eq!(api.get("/health").json(200)["status"], "ok");
    assert_eq!(
        gather(&gather(&[api.get("/v1/models").json(200)], "/data"), "/id"),
        ["a"]
    );
    let path = daemon.site.path("tiny.gguf");
    for socket in [daemon.api(), daemon.control()] {
        let error = socket
            .post(CHAT, &chat(path.to_str().unwrap(), json!({})))
            .json(404);
        assert_eq!(error["error"]["code"], "model_not_found");
    }
    api.get(control::STATUS).error(404);
    api.post(control::LOAD, &json!({ "model": "a" })).error(404);
    assert_eq!(daemon.model("a").state, ModelState::Unloaded);
}

#[test]
fn a_client_that_leaves_is_cancelled() {
    let daemon = tiny::site(&(tiny::table("a") + "parallel = 1")).start();
    for stream in [false, true] {
        let client = daemon
            .api()
            .send("POST", CHAT, endless("a", stream).to_string().as_bytes());
        wait_for("the request to run", || {
            (daemon.model("a").active == 1).then_some(())
        });
        drop(client);
        // The one place in the worker is free for this only if the first is really cancelled.
        tiny::answer(&daemon, "a");
        assert_eq!(daemon.model("a").active, 0);
    }
    assert!(daemon.model("a").tokens < 60_000);
}

#[test]
fn a_client_that_stops_reading_stalls_nobody() {
    let daemon = tiny::daemon();
    // Far more than the socket's buffers hold.
    let bulky = json!({ "max_tokens": 1500, "ignore_eos": true, "stream": true, "logprobs": true, "top_logprobs": 20 });
    let mut unread = daemon.api().post(CHAT, &chat("a", bulky)).events();
    tiny::answer(&daemon, "a");
    daemon.ctl(&["unload", "a"]).success();
    assert_eq!(
        unread.by_ref().last().unwrap()["choices"][0]["finish_reason"],
        "length"
    );
    assert!(unread.done);
}

#[test]
fn a_full_queue_refuses_at_once() {
    let daemon = tiny::site(&format!("limits.queue = 1\n{}", tiny::table("a"))).start();
    let _busy = keep_busy(&daemon, "a");
    assert!(
        daemon
            .api()
            .post(CHAT, &chat("a", json!({})))
            .error(429)
            .contains("limits.queue")
    );
}
