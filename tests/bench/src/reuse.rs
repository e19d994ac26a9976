//! How much of their prompts berth and the peer read again.

use std::path::PathBuf;
use std::time::Instant;

use berth_test_models::{Spec, real_template};
use berth_tests::prompts::UNSEEN;
use berth_tests::{GRANITE, Socket, real_model};
use clap::Args;
use serde_json::{Value, json};

use crate::Result;
use crate::client::{COMPLETIONS, random_tokens};
use crate::model::Model;
use crate::server::{Berth, MODEL_NAME, ON_THE_HOST, Peer, Server};
use crate::shapes::hybrid_shape;
use crate::table::{median, row};

const TURNS: usize = 20;
/// In characters.
const SYSTEM: usize = 2000;
const MESSAGE: usize = 400;
const SIDE_REQUEST: usize = 120;
/// For the whole conversation, at a token for each character.
const ROOM: usize = 14_000;
const PROMPT_TOKENS: usize = 2000;
/// One period of the real model. The counts do not depend on it.
const HYBRID_LAYERS: u32 = 4;

#[derive(Args)]
pub struct Options {
    /// The peer's llama-server
    #[arg(long)]
    peer: PathBuf,
    /// Where the generated model is kept
    #[arg(long)]
    folder: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    let hybrid = Spec {
        chat_template: Some(real_template("Qwen3.5-4B")),
        ..hybrid_shape(HYBRID_LAYERS)
    };
    let models = [
        ("granite", Model::open(&real_model(GRANITE, "Q4_K_M"))?),
        ("hybrid", Model::generate(&hybrid, &options.folder)?),
    ];
    let threads = berth_worker::cores();
    for (name, model) in models {
        let model = &model.with_room_for(ROOM);
        println!(
            "{}",
            row(
                name,
                [
                    "new tokens",
                    "tokens read",
                    "seconds",
                    "n = 1, s",
                    "n = 4, s"
                ]
            )
        );
        measure(
            "berth",
            model,
            &mut Berth::start(model, threads, ON_THE_HOST),
        );
        for (label, cache) in [("The peer", ""), ("The peer, unified", "--kv-unified")] {
            let settings = format!("--device none --flash-attn on --cache-ram 8192 {cache}");
            measure(
                label,
                model,
                &mut Peer::start(&options.peer, model, threads, &settings)?,
            );
        }
    }
    Ok(())
}

fn measure(label: &str, model: &Model, server: &mut dyn Server) {
    let (socket, start) = (server.socket(), Instant::now());
    let (new, read) = converse(&socket);
    let seconds = start.elapsed().as_secs_f64();
    let rounds = [0, 2, 4].map(|seed| {
        [(seed, 1), (seed + 1, 4)].map(|(seed, n)| first_tokens(&socket, model, seed, n))
    });
    let [one, four] = [0, 1].map(|index| median(&rounds.map(|it| it[index])));
    let times = [seconds, one, four].map(|it| format!("{it:.2}"));
    println!(
        "{}",
        row(
            label,
            [new, read]
                .map(|it| it.to_string())
                .into_iter()
                .chain(times)
        )
    );
    server.stop();
}

/// Seconds until each of `choices` has a token, after a prompt that is new.
fn first_tokens(socket: &Socket, model: &Model, seed: u64, choices: u32) -> f64 {
    let prompt = random_tokens(model, PROMPT_TOKENS, seed);
    let request = json!({ "model": MODEL_NAME, "prompt": prompt, "n": choices, "max_tokens": 1, "logit_bias": { "97": 100 } });
    let start = Instant::now();
    socket.post(COMPLETIONS, &request).json(200);
    start.elapsed().as_secs_f64()
}

fn text(seed: usize, characters: usize) -> String {
    let lines =
        (seed..).map(|line| format!("{line}: {}\n", UNSEEN[line * (seed + 1) % UNSEEN.len()]));
    lines
        .flat_map(|line| Vec::from_iter(line.chars()))
        .take(characters)
        .collect()
}

/// The tokens that an agent's prompts add, and those that the server reads. After each turn comes a
/// request of another kind, as for a title, and after every fifth come four.
fn converse(socket: &Socket) -> (u64, u64) {
    let message = |role, content: String| json!({ "role": role, "content": content });
    let (mut new, mut read, mut before) = (0, 0, 0);
    let mut ask = |messages: &[Value]| {
        // The bias keeps random weights from writing broken characters, which fail the peer's parser.
        let request = json!({ "model": MODEL_NAME, "messages": messages, "max_tokens": 4, "logit_bias": { "97": 100 } });
        let usage = &socket.post("/v1/chat/completions", &request).json(200)["usage"];
        let count = |pointer| {
            usage
                .pointer(pointer)
                .and_then(Value::as_u64)
                .expect("a count")
        };
        read += count("/prompt_tokens") - count("/prompt_tokens_details/cached_tokens");
        count("/prompt_tokens")
    };
    let mut history = vec![message("system", text(0, SYSTEM))];
    for turn in 1..=TURNS {
        history.push(message("user", text(100 * turn, MESSAGE)));
        let length = ask(&history);
        new += length - std::mem::replace(&mut before, length);
        history.push(message(
            "assistant",
            format!("Step {turn} is done. What comes next?"),
        ));
        for side in 0..if turn % 5 == 0 { 4 } else { 1 } {
            // With a system text of its own, so that all of it is new.
            let own = |role, part| {
                message(
                    role,
                    text(100 * turn + 50 + 2 * side + part, SIDE_REQUEST / 2),
                )
            };
            new += ask(&[own("system", 0), own("user", 1)]);
        }
    }
    (new, read)
}
