//! berthd finds a local device, plans for it and serves from it. `make test-vulkan` and
//! `make test-cuda` run this.

use berth_api::{DeviceStatus, Plan};
use berth_test_models::{Family, Spec};
use berth_tests::{Daemon, Site, vm_lck, wait_for};
use serde_json::json;

use crate::tiny::COMPLETIONS;

const CONFIG: &str = r#"
    policies.whole = { dense = ["gpu"] }
    policies.cached = { dense = ["gpu"], hot = ["gpu"], hot_budget = "768KiB" }
    policies.host = { dense = ["host"], hot = [] }
"#;

/// The config's line for the first device of the plug-in that the test has been given.
fn first_gpu() -> String {
    let is_cuda = std::env::var("GGML_BACKEND_PATH")
        .unwrap()
        .ends_with("cuda.so");
    let backend = if is_cuda { "cuda" } else { "vulkan" };
    format!("devices.gpu = {{ id = \"{backend}:0\", budget = \"1GiB\" }}\n")
}

/// The log-probability of each token of a greedy answer.
fn answer(daemon: &Daemon, model: &str) -> Vec<f64> {
    let request = json!({
        "model": model,
        "prompt": "A ship lies at its berth.",
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": 1,
    });
    let answer = daemon.api().post(COMPLETIONS, &request).json(200);
    serde_json::from_value(answer["choices"][0]["logprobs"]["token_logprobs"].clone()).unwrap()
}

#[test]
#[ignore = "needs a GPU and its plug-in"]
fn berthd_serves_from_a_gpu_as_planned() {
    let table = |name| {
        format!(
            "models.{name} = {{ path = \"m.gguf\", policy = \"{name}\", context = 256, threads = 1 }}\n"
        )
    };
    let site =
        Site::new(&(first_gpu() + CONFIG + &["whole", "cached", "host"].map(table).concat()));
    let spec = Spec::smallest(Family::Moe);
    spec.write(site.path("m.gguf"));
    let mut berthd = site.berthd();
    // berthd has to find the plug-in by itself.
    berthd.env_remove("GGML_BACKEND_PATH");
    let daemon = site.start_with(berthd);

    let gpu = wait_for("the probe", || {
        let devices: Vec<DeviceStatus> = daemon.ctl_json(&["devices"]);
        devices
            .into_iter()
            .find(|device| device.name == "gpu" && device.missing.is_none())
    });
    assert!(gpu.memory > 0 && !gpu.description.is_empty(), "{gpu:?}");
    println!("{}", daemon.ctl(&["devices"]).success());

    let on_host = answer(&daemon, "host");
    assert_eq!(on_host.len(), 4);
    for name in ["whole", "cached"] {
        let planned: Plan = daemon.ctl_json(&["plan", name]);
        let loaded = daemon.load(name).plan.unwrap();
        let both = format!("planned {planned:?}\nloaded {loaded:?}");
        let (planned, loaded) = (&planned.devices[0], &loaded.devices[0]);
        assert_eq!(loaded.layers.len(), spec.layers as usize, "{both}");
        assert!(
            planned.total.abs_diff(loaded.total) <= planned.total / 100,
            "{both}"
        );

        let on_gpu = answer(&daemon, name);
        assert_eq!(on_gpu.len(), on_host.len());
        let worst = on_gpu
            .iter()
            .zip(&on_host)
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f64::max);
        let model = daemon.model(name);
        println!(
            "{name}: {} bytes planned, {} loaded; log-probabilities within {worst:.1e}; {:?}",
            planned.total, loaded.total, model.pinned_by
        );
        assert!(worst < 0.01, "{on_gpu:?} against {on_host:?}");
        assert_eq!(
            model.hit_rate.is_some_and(|rate| 0.0 < rate && rate < 1.0),
            name == "cached"
        );
        assert!(
            0 < model.pinned_by.engine && model.pinned <= model.lease,
            "{model:?}"
        );
        // Experts are locked in the background, and status follows.
        wait_for("status to give what the kernel does", || {
            let model = daemon.model(name);
            (vm_lck(model.pid.unwrap()) == model.pinned - model.pinned_by.engine).then_some(())
        });
        daemon.ctl(&["unload", name]).success();
    }
}

#[test]
#[ignore = "needs a GPU and its plug-in"]
fn experts_that_the_gpu_cannot_run_stay_on_the_host_with_a_note() {
    let table = |name| {
        format!("models.{name} = {{ path = \"m.gguf\", policy = \"{name}\", context = 256 }}\n")
    };
    let site =
        Site::new(&(first_gpu() + CONFIG + &["whole", "cached", "host"].map(table).concat()));
    Spec::smallest(Family::Mistral4).write(site.path("m.gguf"));
    let daemon = site.start();
    let on_host = answer(&daemon, "host");
    for name in ["whole", "cached"] {
        let plan = daemon.load(name).plan.unwrap();
        let says_why =
            |note: &String| note.contains("\"gpu\" gets no experts: it cannot run the product");
        assert!(plan.notes.iter().any(says_why), "{plan:#?}");
        assert!(
            plan.devices[0].hot == 0 && plan.host.layers.is_empty(),
            "{plan:#?}"
        );
        let pairs = answer(&daemon, name).into_iter().zip(&on_host);
        assert!(pairs.map(|(a, b)| (a - b).abs()).all(|error| error < 0.01));
        daemon.ctl(&["unload", name]).success();
    }
}
