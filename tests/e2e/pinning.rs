//! One cap on pinned memory, as the kernel counts it.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use berth_api::{ModelStatus, Status};
use berth_test_models::Spec;
use berth_tests::{
    Daemon, GRANITE, Lent, MIB, Site, can_lock, real_model, run, vm_lck, wait_for, wait_within,
};
use serde_json::{Value, json};

use crate::tiny::{self, chat};

/// Two models that would each lock more than 300 MiB.
fn two_models(cap: &str) -> String {
    let table =
        |name| format!("[models.{name}]\npath = \"moe.gguf\"\nthreads = 1\ncontext = 256\n");
    format!("host.pin_cap = \"{cap}\"\npolicies.p = {{ dense = [\"host\"], hot = [] }}\n")
        + &["a", "b"]
            .map(|name| table(name) + "policy = \"p\"\n")
            .concat()
}

fn site_with_two_models(cap: &str) -> Site {
    let site = Site::new(&two_models(cap));
    Spec {
        experts: 192,
        ..Spec::moe()
    }
    .write(site.path("moe.gguf"));
    site
}

/// Status gives what the kernel does, and that is the whole lease or else there is a note.
#[track_caller]
fn assert_honest(status: &Status, model: &ModelStatus) {
    assert_eq!(vm_lck(model.pid.unwrap()), model.pinned);
    assert!(model.pinned <= model.lease);
    if can_lock(model.lease) {
        assert!(model.pinned >= model.lease / 10 * 9, "{model:?}");
    } else {
        assert!(status.pin.notes.concat().contains("LimitMEMLOCK"));
        assert!(model.pin_note.as_ref().unwrap().contains("LimitMEMLOCK"));
    }
}

/// Waits until each model has this lease and has locked what it is going to.
fn settled(daemon: &Daemon, lease: u64) -> Status {
    wait_for("the leases to settle", || {
        let status = daemon.status();
        let is_settled = |model: &ModelStatus| {
            let is_full = model.pinned >= lease / 10 * 9 || model.pin_note.is_some();
            model.lease == lease
                && is_full
                && model.pinned <= lease
                && vm_lck(model.pid.unwrap()) == model.pinned
        };
        status
            .models
            .iter()
            .filter(|model| model.pid.is_some())
            .all(is_settled)
            .then_some(status)
    })
}

#[test]
fn two_models_share_the_cap_and_follow_it_down() {
    let daemon = site_with_two_models("400MiB").start();
    let first = daemon.load("a");
    assert!(first.lease > 300 * MIB);

    let loaded = AtomicBool::new(false);
    let most = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = 0;
            while !loaded.load(Ordering::Relaxed) {
                // b only grows and a only shrinks, so read in this order the sum is never too high.
                let second = daemon.model("b").pid.map_or(0, vm_lck);
                most = most.max(second + vm_lck(first.pid.unwrap()));
            }
            most
        });
        let outcome = daemon.ctl(&["load", "b"]);
        loaded.store(true, Ordering::Relaxed);
        outcome.success();
        watcher.join().unwrap()
    });
    let shared = settled(&daemon, 200 * MIB);
    shared
        .models
        .iter()
        .for_each(|model| assert_honest(&shared, model));
    assert!(most <= 400 * MIB && shared.pin.peak <= 400 * MIB);

    let pids = |status: &Status| {
        status
            .models
            .iter()
            .map(|model| model.pid.unwrap())
            .collect::<Vec<_>>()
    };
    let mut running = daemon
        .api()
        .post(
            tiny::CHAT,
            &chat(
                "a",
                json!({ "max_tokens": 200, "ignore_eos": true, "stream": true }),
            ),
        )
        .events();
    daemon.site.write_config(&two_models("6MiB"));
    wait_within(Duration::from_secs(5), "the lower cap", || {
        (pids(&shared).into_iter().map(vm_lck).sum::<u64>() <= 6 * MIB).then_some(())
    });
    assert_eq!(pids(&settled(&daemon, 3 * MIB)), pids(&shared));
    assert_eq!(
        running.by_ref().last().unwrap()["choices"][0]["finish_reason"],
        "length"
    );

    daemon.ctl(&["unload", "a"]).success();
    let alone = settled(&daemon, 6 * MIB);
    assert_honest(&alone, &alone.models[1]);
}

#[test]
fn under_a_low_lock_limit_status_says_what_is_really_locked() {
    let site = Site::new(&two_models("400MiB"));
    Spec::moe().write(site.path("moe.gguf"));
    let berthd = site.berthd();
    let mut limited = Command::new("prlimit");
    limited.arg("--memlock=65536:4194304");
    if nix::unistd::geteuid().is_root() && can_lock(u64::MAX) {
        limited.args([
            "setpriv",
            "--bounding-set=-ipc_lock",
            "--inh-caps=-ipc_lock",
        ]);
    }
    limited
        .arg(berthd.get_program())
        .args(berthd.get_args())
        .env_remove("BERTH_RUN_DIR");
    let daemon = site.start_with(limited);

    daemon.load("a");
    // Locking goes on in the background until it meets the limit.
    let model = wait_for("the limit", || {
        Some(daemon.model("a")).filter(|model| model.pin_note.is_some())
    });
    assert!(
        (MIB..=4 * MIB).contains(&model.pinned),
        "the soft limit was not raised: {model:?}"
    );
    assert_eq!(vm_lck(model.pid.unwrap()), model.pinned);
    assert!(model.pin_note.unwrap().contains("LimitMEMLOCK"));
    let shown = daemon.ctl(&["status"]).success();
    assert!(
        shown.contains("only 4.0 MiB") && shown.contains("LimitMEMLOCK"),
        "{shown}"
    );
}

#[test]
#[ignore = "needs Granite"]
fn granite_answers_from_two_lent_devices_and_pinned_host_memory() {
    let (path, a, b) = (real_model(GRANITE, "Q4_K_M"), Lent::start(), Lent::start());
    let daemon = Daemon::start(&format!(
        "host.pin_cap = \"128MiB\"
         devices.a.id = \"{}\"
         devices.b.id = \"{}\"
         policies.split = {{ dense = [\"host\"], hot = [\"a\", \"b\"], hot_budget = \"300MiB\" }}
         models.granite = {{ path = {path:?}, policy = \"split\", threads = 1 }}",
        a.id(),
        b.id(),
    ));
    let question = json!([{ "role": "user", "content": "What is the capital of France?" }]);
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--unix-socket"])
        .arg(daemon.api().path);
    curl.args(["http://localhost/v1/chat/completions", "-d"]);
    curl.arg(chat("granite", json!({ "messages": question, "max_tokens": 24 })).to_string());
    let reply: Value = serde_json::from_str(&run(&mut curl).success()).unwrap();
    assert!(
        reply["choices"][0]["message"]["content"]
            .as_str()
            .unwrap()
            .contains("Paris"),
        "{reply}"
    );

    let status = settled(&daemon, 128 * MIB);
    let model = &status.models[0];
    assert_honest(&status, model);
    let plan = model.plan.as_ref().unwrap();
    let hot: Vec<_> = plan.devices.iter().map(|place| place.hot).collect();
    assert!(
        hot.len() == 2
            && hot.iter().all(|&bytes| bytes > 100 * MIB)
            && hot.iter().sum::<u64>() <= 300 * MIB,
        "{hot:?}"
    );
    assert_eq!(plan.host.layers.len(), 24);
    let rate = model.hit_rate.unwrap();
    assert!(0.0 < rate && rate < 1.0);
    let shown = daemon.ctl(&["status"]).success();
    for expected in ["layers 0-23", "Pinned", "of 128.0 MiB", "% "] {
        assert!(shown.replace('\n', " ").contains(expected), "{shown}");
    }
}
