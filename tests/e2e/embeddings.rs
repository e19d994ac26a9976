//! How the worker makes embeddings, with an encoder and with a model that writes text.

use berth_test_models::{Family, Spec, TensorType};
use berth_tests::{Daemon, Lent, Site};
use serde_json::{Value, json};

use crate::dialects::EMBEDDINGS;
use crate::tiny::{self, CHAT};

/// Three steps of a prompt.
const CONTEXT: usize = 1536;

fn daemon(family: Family, policy: &str) -> Daemon {
    let site = Site::new(&format!(
        "policies.p = {{ {policy} }}
         models.m = {{ path = \"m.gguf\", policy = \"p\", threads = 1 }}"
    ));
    let spec = Spec {
        weights: TensorType::F32,
        layers: 2,
        context: CONTEXT as u32,
        ..Spec::new(family)
    };
    spec.write(site.path("m.gguf"));
    site.start()
}

fn embed(daemon: &Daemon, inputs: &[String]) -> Vec<Vec<f64>> {
    let answer = daemon
        .api()
        .post(EMBEDDINGS, &json!({ "model": "m", "input": inputs }))
        .json(200);
    let each = answer["data"].as_array().unwrap().iter();
    each.map(|item| serde_json::from_value(item["embedding"].clone()).unwrap())
        .collect()
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(a, b)| (a - b).powi(2))
        .sum::<f64>()
        .sqrt()
}

/// One token for each byte. The two longest differ only in their first half.
fn inputs() -> Vec<String> {
    let half = |letter: &str| letter.repeat(CONTEXT / 2);
    let short = ["a", "the cat", "the cat sat", "dogs", "the cat", "zebra"].map(String::from);
    [half("x") + &half("y"), half("z") + &half("y")]
        .into_iter()
        .chain(short)
        .collect()
}

#[test]
fn an_input_up_to_the_whole_context_has_one_embedding_in_any_company() {
    for family in [Family::Encoder, Family::Dense, Family::Biased] {
        let (daemon, inputs) = (daemon(family, ""), inputs());
        let together = embed(&daemon, &inputs);
        for (input, expected) in inputs.chunks(1).zip(&together) {
            assert!(
                distance(&embed(&daemon, input)[0], expected) < 0.01,
                "{family:?}"
            );
        }
        assert!(distance(&together[0], &together[1]) > 0.1, "{family:?}");
        assert!(distance(&together[3], &together[4]) > 0.1, "{family:?}");

        let beyond = json!({ "model": "m", "input": "x".repeat(CONTEXT + 1) });
        assert!(
            daemon
                .api()
                .post(EMBEDDINGS, &beyond)
                .error(400)
                .contains("1537 tokens")
        );
    }
}

#[test]
fn an_encoder_is_planned_for_whole_inputs_and_writes_no_text() {
    let (local, lent) = (daemon(Family::Encoder, ""), Lent::start());
    let remote = daemon(Family::Encoder, &format!("dense = [\"{}\"]", lent.id()));
    let planned: Value = remote.ctl_json(&["plan", "m"]);
    for (a, b) in embed(&local, &inputs())
        .iter()
        .zip(&embed(&remote, &inputs()))
    {
        assert!(distance(a, b) < 0.01);
    }
    // The engine keeps room for logits at every token, though it has none to give.
    let logits = CONTEXT as u64 * 320 * 4;
    assert!(planned["host"]["compute"].as_u64().unwrap() > logits);
    let refusal = local
        .api()
        .post(CHAT, &tiny::chat("m", json!({})))
        .error(400);
    assert!(refusal.contains("/v1/embeddings"));
}

#[test]
fn embeddings_and_answers_share_a_worker_and_disturb_neither() {
    let daemon = daemon(Family::Moe, "");
    let text = || tiny::answer(&daemon, "m")["choices"][0]["message"].clone();
    let (text_alone, embedded_alone) = (text(), embed(&daemon, &inputs()[2..]));
    std::thread::scope(|scope| {
        let many = scope.spawn(|| embed(&daemon, &[&inputs()[2..]; 50].concat()));
        while !many.is_finished() {
            assert_eq!(text(), text_alone);
        }
        for (found, expected) in many
            .join()
            .unwrap()
            .iter()
            .zip(embedded_alone.iter().cycle())
        {
            assert!(distance(found, expected) < 0.01);
        }
    });
}
