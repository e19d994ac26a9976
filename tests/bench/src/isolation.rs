//! What a constraint costs its own request, and what costly requests cost a bystander.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use berth_tests::extremes::{KINDS, extreme, holding, recursive, with_schema};
use berth_tests::{Daemon, MIB, peak_memory};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::scale::{CHAT, ask, daemon};
use crate::table::{median, row};

const TOKENS: u32 = 128;
const ROUNDS: usize = 7;

fn chat(mut extra: Value, tokens: u32) -> Value {
    extra["model"] = "m".into();
    extra["messages"] =
        json!([{ "role": "user", "content": "Tell a long story about a harbour." }]);
    (extra["max_tokens"], extra["seed"]) = (tokens.into(), 1.into());
    extra
}

/// Tokens a second, from request to reply.
fn speed(daemon: &Daemon, extra: &Value) -> f64 {
    let start = Instant::now();
    let answer = ask(daemon, CHAT, chat(extra.clone(), TOKENS));
    answer["usage"]["completion_tokens"]
        .as_f64()
        .expect("a count")
        / start.elapsed().as_secs_f64()
}

pub fn constraints() {
    let many = |item| holding(json!({ "type": "array", "minItems": 200, "items": item }));
    let record = json!({
        "properties": { "name": { "type": "string", "maxLength": 40 }, "day": { "format": "date" }, "depth": { "minimum": 0, "maximum": 99.5 } },
        "required": ["name", "day", "depth"],
    });
    let mut tree = recursive(4);
    tree["properties"] = many(json!({ "$ref": "#/$defs/node" }))["properties"].take();
    let function = json!({ "name": "note", "parameters": many(record.clone()) });
    let cases = [
        ("Records", with_schema(many(record))),
        (
            "A long string",
            with_schema(holding(json!({ "minLength": 2000 }))),
        ),
        (
            "An ambiguous pattern",
            with_schema(many(json!({ "pattern": "^([a-z]*,?){1,50}$" }))),
        ),
        ("A recursive anyOf", with_schema(tree)),
        (
            "A tool call",
            json!({ "tools": [{ "type": "function", "function": function }], "tool_choice": "required" }),
        ),
    ];
    let daemon = daemon();
    println!(
        "\n{}",
        row("Constrained answers", ["tokens/s", "free", "ratio"])
    );
    for (name, constrained) in cases {
        // With the same prompt.
        let free = json!({ "ignore_eos": true, "tools": constrained["tools"] });
        let rounds = Vec::from_iter((0..ROUNDS).map(|_| {
            let [bound, free] = [&constrained, &free].map(|extra| speed(&daemon, extra));
            [bound, free, bound / free]
        }));
        let medians = [0, 1, 2].map(|at| median(&Vec::from_iter(rounds.iter().map(|it| it[at]))));
        println!("{}", row(name, medians.map(|it| format!("{it:.2}"))));
    }
}

/// The longest wait of a stream for its next event, in milliseconds, while `work` runs.
fn longest_pause(daemon: &Daemon, work: impl FnOnce()) -> f64 {
    let request = chat(json!({ "ignore_eos": true, "stream": true }), 4000);
    let (mut stream, is_over) = (
        daemon.api().post(CHAT, &request).events(),
        AtomicBool::new(false),
    );
    stream.nth(2);
    thread::scope(|scope| {
        let pauses = scope.spawn(|| {
            let mut longest = 0.0f64;
            while !is_over.load(Ordering::Relaxed) {
                let start = Instant::now();
                stream.next().expect("the stream outlasts the work");
                longest = longest.max(1000.0 * start.elapsed().as_secs_f64());
            }
            longest
        });
        work();
        is_over.store(true, Ordering::Relaxed);
        pauses.join().expect("a pause")
    })
}

pub fn bystander() {
    let (daemon, mut random) = (daemon(), SmallRng::seed_from_u64(1));
    println!(
        "\n{}",
        row(
            "Requests near the limits",
            ["status", "ms", "sandbox MiB", "pause, ms"]
        )
    );
    let mut longest = 0.0f64;
    for kind in 0..KINDS {
        let (route, request) = extreme(kind, "m", &mut random);
        let (body, mut figures) = (request.to_string(), (0, 0, 0));
        let pause = longest_pause(&daemon, || {
            thread::scope(|scope| {
                let start = Instant::now();
                let reply = scope.spawn(|| daemon.api().post_bytes(route, body.as_bytes()).status);
                while !reply.is_finished() {
                    figures.2 = figures.2.max(daemon.sandbox_memory() / MIB);
                    thread::sleep(std::time::Duration::from_millis(50));
                }
                (figures.0, figures.1) =
                    (reply.join().expect("a reply"), start.elapsed().as_millis());
            });
        });
        let cells = [
            figures.0.to_string(),
            figures.1.to_string(),
            figures.2.to_string(),
            format!("{pause:.0}"),
        ];
        println!("{}", row(&format!("Kind {kind}"), cells));
        longest = longest.max(pause);
    }
    println!(
        "The bystander's longest pause: {longest:.0} ms. The supervisor's peak: {} MiB",
        peak_memory(daemon.pid()) / MIB
    );
}
