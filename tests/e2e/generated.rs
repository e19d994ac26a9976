//! The generated models are sound: the engine runs them, and their weights have sane sizes.

use berth_test_models::{Family, Spec, TensorType, WEIGHT_TYPES};
use berth_tests::Daemon;
use serde_json::json;
use tempfile::tempdir;

#[test]
fn every_family_and_weight_type_answers() {
    use TensorType::{Q4_K, Q6_K};
    let mut specs = vec![
        Spec::dense(),
        Spec::unequal(&[256, 1024, 512]),
        Spec {
            shards: 3,
            bare_first_shard: true,
            ..Spec::moe()
        },
        Spec {
            expert_weights: Some(Q4_K.into()),
            down_weights: vec![(1, Q6_K)],
            skew: 3.0,
            ..Spec::moe()
        },
    ];
    specs.extend(Family::WITH_EXPERTS.map(Spec::new));
    specs.extend(WEIGHT_TYPES.map(|weights| Spec {
        weights,
        layers: 2,
        ..Spec::moe()
    }));

    let folder = tempdir().unwrap();
    let table = |(index, spec): (usize, &Spec)| {
        let path = spec.write(folder.path().join(format!("m{index}.gguf")));
        format!(
            "[models.m{index}]\npath = {}\ncontext = 256\nthreads = 1\n",
            json!(path)
        )
    };
    let daemon = Daemon::start(&specs.iter().enumerate().map(table).collect::<String>());
    for (index, spec) in specs.iter().enumerate() {
        let request = json!({
            "model": format!("m{index}"), "messages": [{"role": "user", "content": "héllo AB"}],
            "max_tokens": 16, "temperature": 0, "logprobs": true,
        });
        let answer = daemon
            .api()
            .post("/v1/chat/completions", &request)
            .json(200);
        assert_eq!(
            answer["usage"]["prompt_tokens"],
            4 + "user".len() + "héllo A".len() + 11
        );
        assert_eq!(answer["usage"]["completion_tokens"], 16);
        // Weights too small give every token the same chance, and too large give one token all.
        let tokens = answer["choices"][0]["logprobs"]["content"]
            .as_array()
            .unwrap();
        let mean = tokens
            .iter()
            .map(|token| token["logprob"].as_f64().unwrap())
            .sum::<f64>()
            / 16.0;
        assert!((-2.5..-0.3).contains(&mean), "{mean} for {spec:?}");
        daemon.ctl(&["unload", &format!("m{index}")]).success();
    }
}
