//! What is particular to each route: its fields, its errors and its streams.

use std::io::{BufRead, BufReader};

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_tests::signal;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::dialects::{APIS, Api, EMBEDDINGS, MESSAGES, daemon_with_tools, unit_schema, with};
use crate::tiny::{self, CHAT, keep_busy};

#[test]
fn an_answer_keeps_to_its_schema() {
    let daemon = tiny::daemon();
    let named = json!({ "name": "unit", "schema": unit_schema(), "strict": true });
    for api in APIS {
        let format = api.pick(
            json!({ "response_format": { "type": "json_schema", "json_schema": named } }),
            json!({ "text": { "format": with(named.clone(), json!({ "type": "json_schema" })) } }),
            json!({ "output_config": { "format": { "type": "json_schema", "schema": unit_schema() } } }),
        );
        let text = api.ask(&daemon, &with(api.request("hi", 300), format)).text;
        assert_eq!(
            serde_json::from_str(&text).ok(),
            Some(json!({ "unit": "C" })),
            "{text}"
        );
    }
}

#[test]
fn reasoning_is_kept_apart_from_the_answer() {
    let daemon = daemon_with_tools();
    let only_x = |api: Api| {
        with(
            api.request("hi", 40),
            json!({ "logit_bias": { "120": 100 } }),
        )
    };
    let thinking = |thinking| json!({ "thinking": thinking, "output_config": { "effort": "low" } });
    for api in APIS {
        let asked = api.pick(
            json!({ "reasoning_effort": "low" }),
            json!({ "reasoning": { "effort": "low" } }),
            thinking(json!({ "type": "adaptive" })),
        );
        let said = api.ask(&daemon, &with(only_x(api), asked));
        assert_eq!((said.reasoning, said.text), ("x".repeat(40), String::new()));
        let said = api.ask(&daemon, &only_x(api));
        assert_eq!((said.reasoning, said.text), (String::new(), "x".repeat(40)));
    }
    let budget = thinking(json!({ "type": "enabled", "budget_tokens": 6 }));
    let said = Api::Messages.ask(&daemon, &with(only_x(Api::Messages), budget));
    assert_eq!(said.reasoning.trim(), "x".repeat(6));
    assert!(said.text.ends_with("xxx"), "{said:?}");
}

#[test]
fn a_message_goes_on_from_a_prefill_and_its_tokens_can_be_counted() {
    let daemon = tiny::daemon();
    let plain = Api::Messages.request("hi", 3);
    let turns = json!([plain["messages"][0], { "role": "assistant", "content": "well" }]);
    let request = with(
        plain,
        json!({ "messages": turns, "logit_bias": { "120": 100 } }),
    );
    let said = Api::Messages.ask(&daemon, &request);
    // The prompt for "hi" alone has 21 tokens.
    assert_eq!((&*said.text, said.prompt_tokens), ("xxx", 25));
    let usage = daemon.api().post(MESSAGES, &request).json(200)["usage"].take();
    assert_eq!(
        (&usage["input_tokens"], &usage["cache_read_input_tokens"]),
        (&json!(1), &json!(24))
    );

    let count = json!({ "model": "a", "messages": turns });
    let counted = daemon
        .api()
        .post("/v1/messages/count_tokens?beta=true", &count);
    assert_eq!(counted.json(200), json!({ "input_tokens": 25 }));
}

#[test]
fn embeddings_are_the_same_in_every_form() {
    let daemon = tiny::site(&(tiny::table("a") + "embed_token_ids = true")).start();
    let embed = |extra| {
        daemon
            .api()
            .post(EMBEDDINGS, &with(json!({ "model": "a" }), extra))
    };
    let vector = |list: &Value, index: usize| -> Vec<f32> {
        assert_eq!(list["data"][index]["index"], index);
        match &list["data"][index]["embedding"] {
            Value::String(text) => {
                let bytes = BASE64_STANDARD.decode(text).unwrap();
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(f32::from_le_bytes)
                    .collect()
            }
            floats => serde_json::from_value(floats.clone()).unwrap(),
        }
    };
    let batch = embed(json!({ "input": ["a much longer text", "abc"] })).json(200);
    assert_eq!(
        batch["usage"],
        json!({ "prompt_tokens": 21, "total_tokens": 21 })
    );
    let likeness = |other: Vec<f32>| -> f32 {
        vector(&batch, 1)
            .iter()
            .zip(other)
            .map(|(a, b)| a * b)
            .sum()
    };
    assert!(likeness(vector(&batch, 0)) < 0.99);
    for same in [
        json!({ "input": "abc" }),
        json!({ "input": [97, 98, 99] }),
        json!({ "input": [[97, 98, 99], [1]] }),
        json!({ "input": "abc", "encoding_format": "base64" }),
    ] {
        assert!((likeness(vector(&embed(same).json(200), 0)) - 1.0).abs() < 0.002);
    }

    let most = embed(json!({ "input": vec!["a"; 2048], "dimensions": 2 })).json(200);
    assert_eq!(vector(&most, 2047).len(), 2);
    assert!(
        embed(json!({ "input": vec!["a"; 2049] }))
            .error(400)
            .contains("2048")
    );
    assert!(
        embed(json!({ "input": ["a", ""] }))
            .error(400)
            .contains("input[1]")
    );
}

#[test]
fn a_model_is_described_under_its_name_and_its_aliases() {
    let daemon = tiny::site(&(tiny::table("a") + "aliases = [\"org/model:q4\"]")).start();
    for (path, id) in [
        ("a", "a"),
        ("org/model:q4", "org/model:q4"),
        ("org%2Fmodel%3Aq4", "org/model:q4"),
    ] {
        assert_eq!(
            daemon.api().get(&format!("/v1/models/{path}")).json(200)["id"],
            id
        );
    }
    assert_eq!(
        daemon.api().get("/v1/models/b").json(404)["error"]["code"],
        "model_not_found"
    );
    daemon.api().get("/v1/models/%ff").error(400);
}

#[test]
fn past_a_limit_comes_a_400_and_at_it_an_answer() {
    let daemon = daemon_with_tools();
    let post = |extra| daemon.api().post(CHAT, &tiny::chat("a", extra));
    let nested = |levels| {
        let variables = (1..levels).fold(json!({}), |inner, _| json!({ "a": inner }));
        json!({ "chat_template_kwargs": variables })
    };
    post(nested(64)).json(200);
    let tool = |description: &str| json!({ "function": { "name": "f", "parameters": { "description": description } } });
    for (extra, limit) in [
        (nested(65), "64 levels"),
        (nested(200), "recursion limit"),
        (json!({ "tools": vec![tool(""); 1025] }), "1024"),
        (json!({ "tools": [tool(&"a".repeat(256 << 10))] }), "256"),
        (
            json!({ "messages": vec![json!({ "role": "user", "content": "" }); 16_385] }),
            "16384",
        ),
        (json!({ "n": 129 }), "128"),
    ] {
        let message = post(extra).error(400);
        assert!(message.contains(limit), "{message}");
    }
    assert_eq!(
        post(json!({ "n": 128, "max_tokens": 1 })).json(200)["choices"][127]["index"],
        127
    );
}

#[test]
fn every_error_on_anthropics_routes_has_its_envelope() {
    let daemon = tiny::site(&format!("limits.queue = 1\n{}", tiny::table("a"))).start();
    let _busy = keep_busy(&daemon, "a");
    let (api, request) = (daemon.api(), Api::Messages.request("hi", 1));
    let unknown = with(request.clone(), json!({ "model": "b" }));
    for (response, status, kind) in [
        (api.post_bytes(MESSAGES, b"{"), 400, "invalid_request_error"),
        (api.post(MESSAGES, &unknown), 404, "not_found_error"),
        (api.get("/v1/messages/batches"), 404, "not_found_error"),
        (api.get(MESSAGES), 405, "invalid_request_error"),
        (
            api.post_bytes(MESSAGES, &vec![b' '; 50 << 20]),
            413,
            "request_too_large",
        ),
        (api.post(MESSAGES, &request), 429, "rate_limit_error"),
    ] {
        assert_eq!(response.header("retry-after").is_some(), status == 429);
        let body = response.json(status);
        assert_eq!(
            (&body["type"], &body["error"]["type"]),
            (&json!("error"), &json!(kind))
        );
    }
}

#[test]
fn a_model_that_cannot_be_had_says_when_to_try_again() {
    let daemon = tiny::site(&(tiny::table("a") + "load = \"manual\"")).start();
    for api in APIS {
        let response = daemon.api().post(api.route(), &api.request("hi", 1));
        assert_eq!(
            (response.status, response.header("retry-after")),
            (503, Some("5"))
        );
    }
}

#[test]
fn a_stream_that_fails_ends_in_its_own_error_event() {
    let daemon = tiny::daemon();
    let streams = APIS.map(|api| {
        let mut events = daemon
            .api()
            .post(api.route(), &api.endless("hi", true))
            .events();
        // A request that has said nothing yet would go to the next worker.
        events.nth(5).unwrap();
        events
    });
    signal(daemon.model("a").pid.unwrap(), Signal::SIGKILL);
    let [chat, responses, messages] = streams.map(|events| events.last().unwrap());
    assert_eq!(chat["error"]["type"], "server_error");
    assert_eq!(responses["type"], "response.failed");
    assert_eq!(
        responses["response"]["error"]["message"],
        chat["error"]["message"]
    );
    assert_eq!(
        (&messages["type"], &messages["error"]["type"]),
        (&json!("error"), &json!("api_error"))
    );
}

#[test]
fn a_stream_that_waits_for_its_turn_shows_signs_of_life() {
    let daemon = tiny::site(&(tiny::table("a") + "parallel = 1")).start();
    let _busy = keep_busy(&daemon, "a");
    let streams = APIS.map(|api| {
        let request = api.endless("hi", true).to_string();
        let stream = daemon.api().send("POST", api.route(), request.as_bytes());
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        lines.find(|line| line.starts_with("data: ")).unwrap();
        lines
    });
    let worker = daemon.model("a").pid.unwrap();
    signal(worker, Signal::SIGSTOP);
    let signs = [
        (": waiting", 1),
        ("event: response.in_progress", 2),
        ("event: ping", 1),
    ];
    for (lines, (sign, count)) in streams.into_iter().zip(signs) {
        assert_eq!(lines.filter(|line| line == sign).take(count).count(), count);
    }
    signal(worker, Signal::SIGCONT);
}
