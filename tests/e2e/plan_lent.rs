//! Plans are real: models load on lent devices as `ctl plan` said, and answer as on one device.

use berth_api::Plan;
use berth_test_models::{Family, Spec, TensorType};
use berth_tests::{Daemon, Lent, Site};
use serde_json::{Value, json};

/// The model `split` under a policy over the devices `a`, `b` and so on, and the same file as
/// `whole` on one device of its own.
struct Trial {
    daemon: Daemon,
    _lent: Vec<Lent>,
}

impl Trial {
    fn start(spec: &Spec, budgets: &[&str], policy: &str) -> Self {
        let lent: Vec<Lent> = (0..=budgets.len()).map(|_| Lent::start()).collect();
        let mut config = lent[0].config("one", "1GiB");
        for ((name, budget), device) in ('a'..).zip(budgets).zip(&lent[1..]) {
            config += &device.config(&name.to_string(), budget);
        }
        config += &format!("[policies.split]\n{policy}\n[policies.whole]\ndense = [\"one\"]\n");
        for name in ["split", "whole"] {
            config += &format!(
                "[models.{name}]\npath = \"m.gguf\"\npolicy = \"{name}\"\ncontext = 256\nthreads = 1\nkernels = \"ggml\"\n"
            );
        }
        let site = Site::new(&config);
        spec.write(site.path("m.gguf"));
        Self {
            daemon: site.start(),
            _lent: lent,
        }
    }

    /// Plans `split` and loads it. Gives the plan as it was measured.
    #[track_caller]
    fn load_as_planned(&self) -> Plan {
        let planned: Plan = self.daemon.ctl_json(&["plan", "split"]);
        let loaded = self.daemon.load("split").plan.unwrap();
        assert_eq!(planned.devices.len(), loaded.devices.len());
        let devices = planned.devices.iter().zip(&loaded.devices);
        for (planned, loaded) in devices.chain([(&planned.host, &loaded.host)]) {
            let both = format!("planned {planned:?}\nloaded {loaded:?}");
            assert_eq!(planned.layers, loaded.layers, "{both}");
            assert_eq!(planned.expert_layers, loaded.expert_layers, "{both}");
            assert!(
                planned.total.abs_diff(loaded.total) <= planned.total / 100,
                "{both}"
            );
            assert!(loaded.total <= loaded.budget, "{both}");
        }
        assert_eq!(self.logprobs("split"), self.logprobs("whole"));
        loaded
    }

    fn logprobs(&self, model: &str) -> Value {
        let request = json!({
            "model": model,
            "prompt": "A berth is where a ship lies when it is not at sea.",
            "max_tokens": 6,
            "temperature": 0,
            "logprobs": 5,
        });
        let answer = self
            .daemon
            .api()
            .post("/v1/completions", &request)
            .json(200);
        let logprobs = answer["choices"][0]["logprobs"].clone();
        assert_eq!(logprobs["top_logprobs"].as_array().unwrap().len(), 6);
        logprobs
    }
}

/// Nearly four times the bytes, so that the budgets below do not hold it.
fn unquantised(spec: Spec) -> Spec {
    Spec {
        weights: TensorType::F32,
        ..spec
    }
}

#[test]
fn unequal_layers_are_cut_by_their_bytes() {
    let spec = Spec::unequal(&[4096, 4096, 256, 512, 256, 256, 1024, 256]);
    let trial = Trial::start(&spec, &["64MiB", "64MiB"], r#"dense = ["a", "b"]"#);
    let plan = trial.load_as_planned();
    let [a, b] = &plan.devices[..] else {
        panic!("{plan:?}")
    };
    assert!(
        a.layers.len() < 4 && a.layers.len() + b.layers.len() == 8,
        "{plan:?}"
    );
}

#[test]
fn experts_lie_whole_in_a_pool_of_their_own() {
    for family in [Family::Moe, Family::Biased] {
        let policy = "dense = [\"a\"]\nhot = [\"b\", \"c\"]";
        let plan = Trial::start(&Spec::new(family), &["64MiB"; 3], policy).load_as_planned();
        let experts: Vec<_> = plan.devices.iter().map(|d| &d.expert_layers[..]).collect();
        assert_eq!(experts, [&[][..], &[0, 1], &[2, 3]]);
        assert_eq!((plan.devices[0].layers.len(), plan.host.cold), (4, 0));
    }
}

#[test]
fn a_cache_and_a_cold_device_take_what_was_planned() {
    let policy = "dense = [\"a\"]\nhot = [\"a\"]\nhot_budget = \"16MiB\"\n\
                  cold = [\"b\"]\ncold_min_memory = \"1MiB\"";
    let plan =
        Trial::start(&unquantised(Spec::moe()), &["64MiB", "24MiB"], policy).load_as_planned();
    let (a, b) = (&plan.devices[0], &plan.devices[1]);
    assert!(a.hot > 0 && b.cold > 0 && plan.host.cold > 0, "{plan:?}");
}

#[test]
fn host_layers_with_a_cache_take_what_was_planned() {
    let policy = "dense = [\"host\"]\nhot = [\"a\"]\nhot_budget = \"16MiB\"";
    let plan = Trial::start(&unquantised(Spec::moe()), &["64MiB"], policy).load_as_planned();
    assert!(
        plan.devices[0].hot > 0 && plan.host.layers.len() == 4,
        "{plan:?}"
    );
}

#[test]
fn a_layer_too_big_for_any_device_is_spread_over_the_pool() {
    let spec = Spec {
        width: 2048,
        ..Spec::unequal(&[256, 8192, 256])
    };
    let trial = Trial::start(&spec, &["50MiB"; 4], r#"dense = ["a", "b", "c", "d"]"#);
    let plan = trial.load_as_planned();
    assert!(
        plan.notes.iter().any(|note| note.contains("are spread")),
        "{plan:?}"
    );
    let big_layer = 3 * 2048 * 8192 * 34 / 32;
    assert!(plan.devices.iter().all(|device| device.budget < big_layer));
}

#[test]
fn attention_matrices_spread_too() {
    let spec = Spec {
        width: 2048,
        heads: 32,
        kv_heads: 32,
        ..Spec::unequal(&[256])
    };
    let trial = Trial::start(&spec, &["22MiB"; 3], r#"dense = ["a", "b", "c"]"#);
    let plan = trial.load_as_planned();
    let one_matrix = 2048 * 2048 * 34 / 32;
    let weights = plan.devices.iter().map(|device| device.weights);
    assert!(weights.max().unwrap() < 3 * one_matrix, "{plan:?}");
}

#[test]
fn layers_that_do_not_fit_spill_to_a_listed_host() {
    let spec = unquantised(Spec::dense());
    let plan = Trial::start(&spec, &["8MiB"], r#"dense = ["a", "host"]"#).load_as_planned();
    assert!(!plan.host.layers.is_empty() && !plan.devices[0].layers.is_empty());
    assert!(
        plan.notes
            .iter()
            .any(|note| note.contains("spill to the host"))
    );
}
