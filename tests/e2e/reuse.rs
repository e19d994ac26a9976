//! A prompt is not read twice, whatever the model's memory and its template.

use std::thread;

use berth_test_models::{Family, Spec, TensorType, real_template};
use berth_tests::{Daemon, Site};

use rand::prelude::*;
use serde_json::{Value, json};

use crate::tiny::{CHAT, COMPLETIONS};
use crate::worker::{cached, text};

/// In nats. The steps of a resumed prompt have other sizes, and so round differently.
const ROUNDING: f64 = 0.05;
/// The longest of the templates' texts between two messages, at one token for each byte.
const MARKUP: u64 = 150;

/// The template that models of this family come with.
fn template(family: Family) -> &'static str {
    use Family::*;
    match family {
        Qwen35 | Qwen35Mtp | Qwen4Exp => "Qwen3.5-4B",
        Merged => "tencent-Hy3",
        Biased => "openai-gpt-oss-120b",
        Gemma4 => "google-gemma-4-31B-it",
        Glm4 => "GLM-4.7-Flash",
        DeepSeek2 => "deepseek-ai-DeepSeek-V3.1",
        DeepSeek4 => "deepseek-ai-DeepSeek-V4",
        Mistral4 => "mistralai-Ministral-3-14B-Reasoning-2512",
        Nemotron | NemotronLatent => "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        MiniMax => "MiniMax-M2",
        Llama4 | Llama4Top1 => "meta-llama-Llama-3.3-70B-Instruct",
        Step35 => "StepFun3.5-Flash",
        KimiK3 => "Kimi-K3",
        _ => "Qwen-Qwen3-0.6B",
    }
}

/// The model `m`, and the same as `fresh`, which reuses nothing.
fn daemon(family: Family, context: u32) -> Daemon {
    let site = Site::new(&format!(
        "policies.frozen.heat = \"frozen\"
         models.m = {{ path = \"m.gguf\", context = {context}, threads = 1 }}
         models.fresh = {{ path = \"m.gguf\", context = {context}, threads = 1, policy = \"frozen\" }}"
    ));
    Spec {
        chat_template: Some(real_template(template(family))),
        context,
        weights: TensorType::F32,
        ..Spec::small(family).without_choice()
    }
    .write(site.path("m.gguf"));
    site.start()
}

/// The system text, and then the user's and the assistant's in turn.
fn chat(model: &str, texts: &[&str], thinks: bool) -> Value {
    let roles = ["system"]
        .into_iter()
        .chain(["user", "assistant"].into_iter().cycle());
    let messages = roles
        .zip(texts)
        .map(|(role, text)| json!({ "role": role, "content": text }));
    json!({
        "model": model, "messages": Vec::from_iter(messages), "max_tokens": 2, "temperature": 0,
        "logprobs": true, "chat_template_kwargs": { "enable_thinking": thinks },
    })
}

fn complete(daemon: &Daemon, model: &str, prompt: &str, choices: usize, tokens: usize) -> Value {
    let request = json!({
        "model": model, "prompt": prompt, "n": choices, "max_tokens": tokens, "temperature": 0, "logprobs": 0,
    });
    daemon.api().post(COMPLETIONS, &request).json(200)
}

fn token_logprobs(answer: &Value, choice: usize) -> Vec<f64> {
    serde_json::from_value(answer["choices"][choice]["logprobs"]["token_logprobs"].clone()).unwrap()
}

fn prompt_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens"].as_u64().unwrap()
}

fn logprobs(choice: &Value) -> Vec<f64> {
    let tokens = choice["logprobs"]["content"].as_array().expect("tokens");
    Vec::from_iter(tokens.iter().map(|it| it["logprob"].as_f64().unwrap()))
}

/// Reasoning has no log-probabilities, so only its text is compared.
#[track_caller]
fn assert_as_fresh(case: &str, got: &Value, fresh: &Value) {
    assert_eq!(cached(fresh), 0);
    let fresh = &fresh["choices"][0];
    assert_eq!(got["message"], fresh["message"], "{case}");
    assert_within_rounding(case, &logprobs(got), &logprobs(fresh));
}

#[track_caller]
fn assert_within_rounding(case: &str, got: &[f64], fresh: &[f64]) {
    let is_close = got.iter().zip(fresh).all(|(a, b)| (a - b).abs() < ROUNDING);
    assert!(
        got.len() == fresh.len() && is_close,
        "{case}: {got:?} and {fresh:?}"
    );
}

#[test]
fn every_way_of_resuming_gives_the_log_probabilities_of_a_fresh_request() {
    let (start, [a, b, c]) = (
        text(0, 400),
        [1, 2, 3].map(|seed| seed.to_string() + &text(seed, 200)),
    );
    // Each with the least that it finds in any kind of memory.
    let prompts = [
        ("from nothing", format!("{start}{a}"), 0),
        ("the same again", format!("{start}{a}"), 600),
        ("going on", format!("{start}{a}{c}"), 600),
        ("parting at a new place", format!("{start}{b}"), 0),
        ("parting there again", format!("{start}{c}"), 400),
        ("back at the first", format!("{start}{a}{c}{b}"), 800),
    ];
    for family in Family::WITH_EXPERTS {
        let daemon = daemon(family, 4096);
        for (name, prompt, least) in &prompts {
            let ask = |model, n| complete(&daemon, model, prompt, n, 3);
            let (got, fresh, case) = (ask("m", 2), ask("fresh", 1), format!("{family:?}: {name}"));
            assert!(cached(&got) >= *least, "{case}: {}", got["usage"]);
            assert_eq!((cached(&fresh), token_logprobs(&fresh, 0).len()), (0, 3));
            (0..2).for_each(|choice| {
                assert_within_rounding(
                    &case,
                    &token_logprobs(&got, choice),
                    &token_logprobs(&fresh, 0),
                )
            });
        }
    }
}

#[test]
fn a_chat_resumes_near_where_it_parts_and_answers_as_a_fresh_one() {
    let [system, long, first, second, other] =
        [(0, 600), (1, 400), (2, 40), (3, 40), (4, 40)].map(|(seed, length)| text(seed, length));
    let answer = "It is where a ship lies.";
    // Each with the length of the text that no earlier one has.
    let chats: [(&str, &[&str], usize); 6] = [
        ("the same again", &[&system, &first], 0),
        (
            "the next turn",
            &[&system, &first, answer, &long],
            answer.len() + long.len(),
        ),
        (
            "a long last message replaced",
            &[&system, &first, answer, &second],
            second.len(),
        ),
        ("another conversation", &[&system, &other], other.len()),
        (
            "the first one again",
            &[&system, &first, answer, &second],
            0,
        ),
        (
            "its next turn",
            &[&system, &first, answer, &second, answer, "Why?"],
            answer.len() + 4,
        ),
    ];
    for (family, thinks) in Family::WITH_EXPERTS
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let daemon = daemon(family, 4096);
        let ask = |model, texts| {
            daemon
                .api()
                .post(CHAT, &chat(model, texts, thinks))
                .json(200)
        };
        ask("m", chats[0].1);
        for (name, texts, new) in chats {
            let (got, case) = (
                ask("m", texts),
                format!("{family:?}, thinking {thinks}: {name}"),
            );
            let read = prompt_tokens(&got) - cached(&got);
            println!("{case}: read {read} for {new} new");
            assert!(read <= new as u64 + 2 * MARKUP, "{case}: {}", got["usage"]);
            assert_as_fresh(&case, &got["choices"][0], &ask("fresh", texts));
        }
    }
}

#[test]
fn small_requests_leave_a_long_conversation_in_the_context() {
    for family in Family::WITH_EXPERTS {
        let daemon = daemon(family, 16384);
        let complete = |prompt: String| cached(&complete(&daemon, "m", &prompt, 1, 1));
        complete(text(0, 12_000));
        // More than any model has sequences.
        for seed in 0..40 {
            complete(format!("{seed:02}{}", text(seed, 40)));
        }
        assert_eq!(complete(text(0, 12_000)), 11_999, "{family:?}");
    }
}

#[test]
fn choices_and_agents_that_come_together_read_their_prefix_once() {
    let system = text(0, 600);
    for family in Family::WITH_EXPERTS {
        // Four prompts would not fit side by side.
        let (daemon, case) = (daemon(family, 2048), format!("{family:?}"));
        let ask = |request: Value| daemon.api().post(CHAT, &request).json(200);
        let mut four = chat("m", &[&system, "Hello."], false);
        four["n"] = 4.into();
        let (got, fresh) = (ask(four), ask(chat("fresh", &[&system, "Hello."], false)));
        let run = daemon.model("m").tokens;
        assert!(run < prompt_tokens(&got) + MARKUP, "{case}: {run}");
        for choice in 0..4 {
            assert_as_fresh(&case, &got["choices"][choice], &fresh);
        }

        let (system, tasks) = (text(1, 600), ["One.", "Two.", "Three.", "Four."]);
        let answers = thread::scope(|scope| {
            let (ask, system) = (&ask, &system);
            let agent = |task| scope.spawn(move || ask(chat("m", &[system, task], false)));
            tasks.map(agent).map(|it| it.join().unwrap())
        });
        let read: u64 = answers
            .iter()
            .map(|it| prompt_tokens(it) - cached(it))
            .sum();
        assert!(
            read < prompt_tokens(&answers[0]) + 4 * MARKUP,
            "{case}: {read}"
        );
        for (got, task) in answers.iter().zip(tasks) {
            assert_as_fresh(
                &case,
                &got["choices"][0],
                &ask(chat("fresh", &[&system, task], false)),
            );
        }
    }
}

/// The engine's caches have limits of their own, which the scheduler's model of them may lack.
#[test]
fn a_crowd_of_branching_prompts_is_answered_rightly_in_a_tight_context() {
    use Family::*;
    let families = [
        Moe, Biased, Gemma4, Llama4, DeepSeek4, Qwen35, Qwen4Exp, Nemotron, KimiK3,
    ];
    // The second is the least in which a sliding window takes checkpoints.
    for (family, context) in families.into_iter().flat_map(|it| [(it, 768), (it, 1280)]) {
        let daemon = &daemon(family, context);
        let client = |seed| {
            let mut random = StdRng::seed_from_u64(seed);
            for _ in 0..8 {
                let parts = (0..random.random_range(1..6)).map(|depth| {
                    let branch = random.random_range(0..=depth);
                    format!("{branch}{}", text(depth + branch, 30 + 35 * depth))
                });
                let prompt = String::from_iter(parts);
                let (choices, tokens) = (random.random_range(1..4), random.random_range(1..24));
                let got = complete(daemon, "m", &prompt, choices, tokens);
                let fresh = token_logprobs(&complete(daemon, "fresh", &prompt, 1, 1), 0);
                for choice in 0..choices {
                    let case = format!("{family:?} in {context}, client {seed}");
                    assert_within_rounding(&case, &token_logprobs(&got, choice)[..1], &fresh);
                }
            }
        };
        thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || client(seed));
            }
        });
        assert!(
            !daemon.log().contains("could not resume"),
            "{family:?} in {context}"
        );
    }
}
