//! The daemon plans and serves every family, on the host and with an expert cache, and answers as
//! the plain engine does.

use berth_test_models::{Family, SLIDING_WINDOW, Spec};
use berth_tests::{Daemon, Lent, Site};
use serde_json::json;

use crate::tiny::COMPLETIONS;

/// Each model's name, policy and kernels. The first lies whole on one device, which leaves berth
/// nothing to compute.
const MODELS: [(&str, &str, &str); 3] = [
    ("plain", "whole", "ggml"),
    ("cached", "cached", "ggml"),
    ("host", "host", "berth"),
];
/// In nats. Logits have a spread of three, and rounding moves them by a hundredth or two.
const ROUNDING: f64 = 0.2;

fn daemon(spec: &Spec, kv: &str, lent: &Lent) -> Daemon {
    let tensors = spec.shape().tensors.into_iter();
    let experts = tensors.filter(|tensor| tensor.name.contains("_exps."));
    let expert_bytes: u64 = experts
        .filter_map(|tensor| tensor.kind.bytes(&tensor.dims))
        .sum();
    let mut config = format!(
        "policies.whole = {{ dense = [\"a\"] }}
         policies.host = {{ dense = [\"host\"], hot = [] }}
         policies.cached = {{ dense = [\"host\"], hot = [\"a\"], hot_budget = \"{}B\" }}
         {}",
        expert_bytes * 2 / 3,
        lent.config("a", "1GiB"),
    );
    for (name, policy, kernels) in MODELS {
        config += &format!(
            "[models.{name}]\npath = \"m.gguf\"\npolicy = \"{policy}\"\nkernels = \"{kernels}\"
             kv = \"{kv}\"\ncontext = 512\nthreads = 1\n"
        );
    }
    let site = Site::new(&config);
    spec.write(site.path("m.gguf"));
    site.start()
}

/// The highest log-probability after a prompt that is longer than any sliding window, after each
/// of a few more tokens, and after another ending.
fn logprobs(daemon: &Daemon, model: &str) -> Vec<f64> {
    let sentence = "a berth is where a ship lies when it is not at sea. ";
    let text = sentence.repeat(SLIDING_WINDOW as usize / sentence.len() + 1);
    let after = |ending| {
        let prompt = format!("{text}{ending}");
        let request = json!({ "model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0 });
        let answer = daemon.api().post(COMPLETIONS, &request).json(200);
        answer["choices"][0]["logprobs"]["token_logprobs"][0]
            .as_f64()
            .unwrap()
    };
    ["so", "so ", "so i", "so it", "and"].map(after).into()
}

#[test]
fn every_family_answers_as_the_plain_engine() {
    let lent = Lent::start();
    let caches = ["f16", "q8_0"].into_iter().cycle();
    for (family, kv) in Family::WITH_EXPERTS.into_iter().zip(caches) {
        let daemon = daemon(&Spec::small(family).without_choice(), kv, &lent);
        let mut plain = None;
        for (name, policy, kernels) in MODELS {
            let got = logprobs(&daemon, name);
            let plain = plain.get_or_insert_with(|| got.clone());
            let errors = got.iter().zip(&*plain).map(|(a, b)| (a - b).abs());
            let worst = errors.fold(0.0, f64::max);
            let case = format!("{family:?} with {kv} as {name}");
            println!("{case}: {worst:.3}");
            assert!(
                worst <= if kernels == "ggml" { 0.0 } else { ROUNDING },
                "{case}: {got:?} and {plain:?}"
            );
            let hits = daemon.model(name).cache.map_or(0, |cache| cache.hits);
            assert_eq!(hits > 0, policy == "cached", "{case}");
            // The device serves one worker at a time.
            daemon.ctl(&["unload", name]).success();
        }
    }
}
