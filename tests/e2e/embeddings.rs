//! How the worker makes embeddings, with an encoder and with a model that writes text.

use berth_store::gguf::TensorShape;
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

#[test]
fn every_family_gives_a_vector_or_a_refusal_and_its_worker_lives() {
    for family in Family::WITH_EXPERTS {
        let site = Site::new("models.m = { path = \"m.gguf\", threads = 1 }");
        Spec::small(family).write(site.path("m.gguf"));
        let daemon = site.start();
        let worker = daemon.load("m").pid;
        let reply = daemon
            .api()
            .post(EMBEDDINGS, &json!({ "model": "m", "input": "x" }));
        if reply.status == 200 {
            assert!(
                reply.json(200)["data"][0]["embedding"][0].is_f64(),
                "{family:?}"
            );
        } else {
            assert!(reply.error(400).contains("embedding model"), "{family:?}");
        }
        assert_eq!(daemon.model("m").pid, worker, "{family:?}");
    }
}

#[test]
fn token_ids_are_refused_with_the_clients_setting() {
    let request = json!({ "model": "a", "input": [[15, 16]] });
    let message = tiny::daemon().api().post(EMBEDDINGS, &request).error(400);
    assert!(
        message.contains("check_embedding_ctx_length") && message.contains("embed_token_ids"),
        "{message}"
    );
}

#[test]
fn a_reranker_without_a_pooling_key_makes_no_embedding() {
    let mut shape = Spec::new(Family::Encoder).shape();
    shape.metadata.remove("bert.pooling_type");
    let norm = shape
        .tensors
        .iter()
        .find(|it| it.name == "token_embd_norm.weight")
        .unwrap()
        .clone();
    shape.tensors.push(TensorShape {
        name: "cls.output.weight".into(),
        ..norm
    });
    let site = Site::new("models.m = { path = \"m.gguf\", threads = 1 }");
    shape.write(&site.path("m.gguf"));
    let reply = site
        .start()
        .api()
        .post(EMBEDDINGS, &json!({ "model": "m", "input": "x" }));
    assert!(reply.error(400).contains("ranks documents"));
}
