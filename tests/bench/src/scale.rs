//! How time and memory grow with a request's size, and how `ctl status` fares in a crowd.

use std::thread;
use std::time::Instant;

use berth_tests::extremes::with_schema;
use berth_tests::{Daemon, MIB, SMOLLM2, peak_memory, real_model, wait_for};
use serde_json::{Value, json};

use crate::table::{median, quantile, row};

const TEMPLATE: &str = include_str!("../../data/chatml-tools.jinja");
pub const CHAT: &str = "/v1/chat/completions";
const COUNT: &str = "/v1/messages/count_tokens";
const SENTENCE: &str = "The tide left the harbour at four, and the pilots went home. ";
const ROUNDS: usize = 3;
const CLIENTS: usize = 256;

/// What differs between two requests comes first, so that no prefix is cached.
type Shape = fn(units: usize, round: usize) -> Value;

fn user(content: String) -> Value {
    json!({ "role": "user", "content": content })
}

fn one_message(sentences: usize, round: usize) -> Value {
    json!({ "messages": [user(format!("{round} {}", SENTENCE.repeat(sentences)))] })
}

fn one_word(syllables: usize, _: usize) -> Value {
    json!({ "messages": [user("ha".repeat(syllables))] })
}

fn many_messages(turns: usize, _: usize) -> Value {
    let turn = [
        json!({ "role": "assistant", "content": SENTENCE }),
        user(SENTENCE.into()),
    ];
    json!({ "messages": turn.iter().cycle().take(2 * turns).collect::<Vec<_>>() })
}

fn many_tools(count: usize, _: usize) -> Value {
    let schema = json!({ "type": "object", "properties": { "where": { "type": "string" }, "when": { "type": "integer" } } });
    let tool = |number| json!({ "name": format!("tool{number}"), "description": SENTENCE.repeat(8), "input_schema": schema });
    json!({ "messages": [user(SENTENCE.into())], "tools": (0..count).map(tool).collect::<Value>() })
}

fn many_properties(count: usize, round: usize) -> Value {
    let property =
        |n| json!({ "type": "string", "pattern": format!("^[a-z]{{{}}}", n % 50 + round) });
    let properties = Value::from_iter((0..count).map(|n| (format!("p{n}"), property(n))));
    let mut request = with_schema(json!({ "type": "object", "properties": properties }));
    request["messages"] = json!([user(SENTENCE.into())]);
    request
}

pub fn daemon() -> Daemon {
    let (path, template) = (json!(real_model(SMOLLM2, "Q8_0")), json!(TEMPLATE));
    let daemon = Daemon::start(&format!(
        "models.m = {{ path = {path}, chat_template = {template} }}"
    ));
    daemon.load("m");
    daemon
}

pub fn ask(daemon: &Daemon, route: &str, mut request: Value) -> Value {
    request["model"] = json!("m");
    if route == CHAT && request["max_tokens"].is_null() {
        request["max_tokens"] = json!(1);
    }
    daemon.api().post(route, &request).json(200)
}

/// Tokens, milliseconds, and the MiB by which the peaks of supervisor, worker and sandbox rose.
fn measure(route: &str, shape: Shape, units: usize) -> [f64; 3] {
    let daemon = daemon();
    let worker = daemon.model("m").pid.expect("a worker");
    let peak = || peak_memory(daemon.pid()) + peak_memory(worker);
    ask(&daemon, route, shape(1, 0));
    let (before, mut tokens) = (peak(), None);
    let times = (1..=ROUNDS).map(|round| {
        let (request, start) = (shape(units, round), Instant::now());
        let answer = ask(&daemon, route, request);
        tokens = answer["input_tokens"]
            .as_f64()
            .or(answer["usage"]["prompt_tokens"].as_f64());
        1000.0 * start.elapsed().as_secs_f64()
    });
    let time = median(&times.collect::<Vec<_>>());
    // A sandbox is gone before its peak can be read, so it is watched in a round that is not timed.
    let sandbox = thread::scope(|scope| {
        let request = scope.spawn(|| ask(&daemon, route, shape(units, ROUNDS + 1)));
        let samples =
            std::iter::from_fn(|| (!request.is_finished()).then(|| daemon.sandbox_memory()));
        samples.max().unwrap_or(0)
    });
    [
        tokens.expect("a count"),
        time,
        (peak() + sandbox - before) as f64 / MIB as f64,
    ]
}

pub fn run() {
    println!(
        "{}",
        row(
            "At the usual size, and ten times it",
            ["tokens", "ms", "MiB"]
        )
    );
    let cases: [(_, _, Shape, _); 6] = [
        ("One message, counted", COUNT, one_message, 1000),
        ("One word, counted", COUNT, one_word, 15_000),
        ("Many messages, counted", COUNT, many_messages, 200),
        ("Many tools, counted", COUNT, many_tools, 40),
        ("A schema's properties, answered", CHAT, many_properties, 40),
        ("One message, answered", CHAT, one_message, 40),
    ];
    for (name, route, shape, units) in cases {
        let [usual, larger] = [units, 10 * units].map(|units| measure(route, shape, units));
        let ratios = [0, 1, 2].map(|figure| larger[figure] / usual[figure]);
        for (label, figures) in [(name, usual), ("  ten times", larger), ("  ratio", ratios)] {
            println!(
                "{}",
                row(label, figures.map(|figure| format!("{figure:.1}")))
            );
        }
    }
    crowd();
}

fn crowd() {
    let daemon = daemon();
    let status_times = || {
        let time = |_| {
            let start = Instant::now();
            daemon.status();
            1000.0 * start.elapsed().as_secs_f64()
        };
        let times: Vec<f64> = (0..40).map(time).collect();
        [median(&times), quantile(&times, 1.0)].map(|time| format!("{time:.1}"))
    };
    println!("\n{}", row("ctl status, ms", ["median", "longest"]));
    println!("{}", row("Idle", status_times()));
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            let daemon = &daemon;
            scope.spawn(move || ask(daemon, CHAT, one_message(1, client)));
        }
        wait_for("the crowd", || {
            (daemon.model("m").active as usize > CLIENTS * 3 / 4).then_some(())
        });
        println!(
            "{}",
            row(
                &format!("While {CLIENTS} clients are answered"),
                status_times()
            )
        );
    });
}
