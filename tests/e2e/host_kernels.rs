//! The plan says whose kernels run the host's weights, and the worker does as it says.

use std::fs;

use berth_api::{Fallback, Plan, Repack, WeightKind};
use berth_protocol::HostKernels;
use berth_test_models::{Spec, TensorType};
use berth_tests::{Daemon, MIB, Site};
use serde_json::json;

/// `own` and `copied` with berth's kernels and `plain` with ggml's, from one file.
fn config(host: &str) -> String {
    let table = |name, kernels| {
        format!(
            "models.{name} = {{ path = \"m.gguf\", policy = \"p\", context = 256, threads = 1, \
             kernels = \"{kernels}\" }}\n"
        )
    };
    format!("{host}\npolicies.p = {{ dense = [\"host\"], hot = [] }}\n")
        + &table("own", "berth")
        + &table("plain", "ggml")
        + &table("copied", "berth").replace(" }", ", mmap = false }")
}

fn start(spec: &Spec) -> Daemon {
    let site = Site::new(&config(""));
    spec.write(site.path("m.gguf"));
    site.start()
}

/// berth has no kernel for the experts' IQ1_S, and ggml repacks the Q4_0 beside it in layers 1 and
/// 2, on any processor with AVX2 or dot products. Every expert is used, since a router would turn a
/// rounding error into another choice.
fn mixed() -> Spec {
    Spec {
        weights: TensorType::Q4_K,
        expert_weights: Some(TensorType::IQ1_S.into()),
        down_weights: vec![(1, TensorType::Q4_0), (2, TensorType::Q4_0)],
        experts: 8,
        experts_used: 8,
        ffn: 8192,
        ..Spec::moe()
    }
}

/// The likeliest tokens' log-probabilities after a prompt.
fn logprobs(daemon: &Daemon, model: &str) -> Vec<f64> {
    let request = json!({ "model": model, "prompt": "A berth", "max_tokens": 1, "logprobs": 5 });
    let answer = daemon.api().post("/v1/completions", &request).json(200);
    let top = answer["choices"][0]["logprobs"]["top_logprobs"][0].as_object();
    let mut top: Vec<f64> = top.unwrap().values().filter_map(|it| it.as_f64()).collect();
    top.sort_by(|a, b| b.total_cmp(a));
    top[..3].to_vec()
}

/// The worker's memory that no file is behind.
fn anonymous_bytes(daemon: &Daemon, model: &str) -> u64 {
    let pid = daemon.model(model).pid.unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("RssAnon:"));
    let kib = line.unwrap().trim_end_matches("kB").trim();
    kib.parse::<u64>().unwrap() << 10
}

#[test]
fn the_plan_names_the_kernels_of_a_covered_model() {
    let daemon = start(&Spec::moe());
    let plan: Plan = daemon.ctl_json(&["plan", "own"]);
    let experts = plan
        .kernels
        .iter()
        .find(|it| it.part == WeightKind::Experts);
    let experts = experts.unwrap();
    assert_eq!(
        (&experts.layers[..], &experts.types[..]),
        (&[0, 1, 2, 3][..], &["Q8_0".to_owned()][..])
    );
    let expected = match berth_host::instructions(HostKernels::Berth).map(|set| set.name()) {
        Some(set) => format!("berth's {set} kernels run"),
        None => "berth has none for this processor".into(),
    };
    let shown = daemon.ctl(&["plan", "own"]).success();
    assert!(shown.contains(&expected), "{shown}");
    let shown = daemon.ctl(&["plan", "plain"]).success();
    assert!(
        shown.contains("ggml's kernels run the host's weights, without repacking"),
        "{shown}"
    );
}

#[test]
fn experts_without_a_kernel_are_repacked_as_planned() {
    let daemon = start(&mixed());
    let planned: Plan = daemon.ctl_json(&["plan", "own"]);
    let layers = |repack| {
        let mut uses = planned.kernels.iter();
        let found = uses.find(|it| it.part == WeightKind::Experts && it.repack == Some(repack));
        found.map(|it| it.layers.clone())
    };
    assert_eq!(
        [Repack::Yes, Repack::NoLayout].map(layers),
        [Some(vec![1, 2]), Some(vec![0, 3])]
    );

    let [own, plain] = ["own", "plain"].map(|name| daemon.load(name).plan.unwrap());
    assert_eq!(
        (own.host.cold, own.host.weights),
        (plain.host.cold, plain.host.weights)
    );
    assert!(own.host.total.abs_diff(planned.host.total) <= planned.host.total / 100);
    assert!(
        plain
            .kernels
            .iter()
            .all(|it| it.fallback == Some(Fallback::Setting))
    );

    // The copy is really there.
    let copied = anonymous_bytes(&daemon, "own") - anonymous_bytes(&daemon, "plain");
    assert!(own.host.repacked >= 18 * MIB && plain.host.repacked == 0);
    assert!(
        copied.abs_diff(own.host.repacked) <= 3 * MIB,
        "{copied} against {own:?}"
    );

    assert_eq!(
        daemon.load("copied").plan.unwrap().host.total,
        own.host.total
    );

    let [own, copied, plain] = ["own", "copied", "plain"].map(|name| logprobs(&daemon, name));
    assert_eq!(own, copied);
    assert!(
        own.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 0.1),
        "{own:?} against {plain:?}"
    );
}

#[test]
fn a_model_past_the_budget_stays_mapped() {
    let daemon = start(&mixed());
    let whole: Plan = daemon.ctl_json(&["plan", "own"]);
    let budget = format!(
        "host.budget = \"{}B\"",
        whole.host.total - whole.host.cold / 2
    );
    daemon.site.write_config(&config(&budget));
    daemon.ctl(&["reload"]).success();
    let plan = daemon.load("own").plan.unwrap();
    assert!(plan.host.mapped > 0 && plan.host.repacked == 0, "{plan:?}");
    assert!(
        plan.kernels
            .iter()
            .any(|it| it.repack == Some(Repack::NoRoom))
    );
    assert!(logprobs(&daemon, "own").iter().all(|it| it.is_finite()));
}
