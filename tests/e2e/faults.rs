//! Workers that are killed, hang, or lose their device or their file.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use berth_api::ModelState;
use berth_test_models::Spec;
use berth_tests::{
    Daemon, Flaw, Lent, Site, Wire, descriptors, free_port, is_alive, signal, wait_for,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::tiny::{self, CHAT, chat, final_error, keep_busy, table};

const HANG: Duration = Duration::from_secs(4);
/// More than a probe and a dry run send to a device, and less than the weights.
const BEFORE_THE_WEIGHTS: usize = 200_000;

/// The model `a` takes one request at a time, on this device. `b` lies on the host.
fn daemon_on(device: &str) -> Daemon {
    let general = format!("limits.hang = \"{HANG:?}\"\npolicies.p.dense = [{device:?}]\n");
    let a = table("a") + "parallel = 1\npolicy = \"p\"\n";
    tiny::site(&(general + &a + &table("b"))).start()
}

#[track_caller]
fn wait_for_successor(daemon: &Daemon, old: u32) {
    wait_for("another worker", || {
        let model = daemon.model("a");
        (model.state == ModelState::Ready && model.pid != Some(old)).then_some(())
    });
    assert!(!is_alive(old));
}

#[test]
fn a_killed_or_stopped_worker_fails_only_what_it_had_begun() {
    let daemon = daemon_on("host");
    let other = daemon.load("b").pid;
    daemon.load("a");
    let booked = daemon.status().host.booked;
    let expected = tiny::answer(&daemon, "a")["choices"].clone();
    for (blow, cause) in [
        (Signal::SIGKILL, "SIGKILL"),
        (Signal::SIGSTOP, "no progress for 4s"),
    ] {
        let doomed = keep_busy(&daemon, "a");
        let worker = daemon.model("a").pid.unwrap();
        // Its stream has begun, though its turn has not come.
        let request = chat("a", json!({ "stream": true }));
        let mut queued = daemon.api().post(CHAT, &request).events();
        let mut bystander = keep_busy(&daemon, "b");
        signal(worker, blow);
        assert!(bystander.nth(100).unwrap()["choices"].is_array());
        drop(bystander);
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(tiny::answer(&daemon, "a")["choices"], expected));
            let error = final_error(doomed);
            assert!(error.contains(cause), "{error}");
            assert!(queued.by_ref().all(|it| it["choices"].is_array()) && queued.done);
        });
        wait_for_successor(&daemon, worker);
        assert_eq!(daemon.status().host.booked, booked);
    }
    assert_eq!(daemon.model("b").pid, other);
}

#[test]
fn an_idle_worker_is_left_in_peace_unless_it_is_stopped_and_then_backs_off() {
    let daemon = daemon_on("host");
    let [first, other] = ["a", "b"].map(|name| daemon.load(name).pid.unwrap());
    signal(first, Signal::SIGSTOP);
    wait_for_successor(&daemon, first);
    assert_eq!(daemon.model("b").pid, Some(other));

    let (second, killed) = (daemon.model("a").pid.unwrap(), Instant::now());
    signal(second, Signal::SIGKILL);
    let failed = daemon.wait_for_state("a", ModelState::Failed);
    assert!(failed.reason.unwrap().contains("SIGKILL"));
    tiny::answer(&daemon, "a");
    assert!(killed.elapsed() >= Duration::from_secs(4));
}

#[test]
fn a_model_whose_device_freezes_or_dies_waits_for_it_and_comes_back() {
    let lent = Lent::start();
    let daemon = daemon_on(&lent.id());
    let lose_by = |blow| {
        let doomed = keep_busy(&daemon, "a");
        signal(lent.pid(), blow);
        let error = final_error(doomed);
        let waiting = daemon.wait_for_state("a", ModelState::Waiting);
        assert!(waiting.reason.unwrap().contains(&lent.address()));
        tiny::answer(&daemon, "b");
        error
    };

    let error = lose_by(Signal::SIGSTOP);
    assert!(error.contains("no progress"), "{error}");
    signal(lent.pid(), Signal::SIGCONT);
    daemon.wait_for_state("a", ModelState::Ready);
    tiny::answer(&daemon, "a");

    let error = lose_by(Signal::SIGKILL);
    assert!(
        error.contains(&lent.address()) && error.contains("lender has stopped"),
        "{error}"
    );
    let _lent = Lent::start_on(lent.address().split_once(':').unwrap().1.parse().unwrap());
    daemon.wait_for_state("a", ModelState::Ready);
}

#[test]
fn a_dry_run_or_a_load_that_hangs_is_given_up_and_others_load() {
    for (limit, cause) in [(200, "the dry run"), (BEFORE_THE_WEIGHTS, "no progress")] {
        let lent = Lent::start();
        let wire = Wire::to(&lent);
        wire.set(Flaw::StallsAfter(limit));
        let daemon = daemon_on(&wire.id());
        thread::scope(|scope| {
            let load = scope.spawn(|| daemon.api().post(CHAT, &chat("a", json!({}))).error(500));
            wait_for("the stall", || (wire.stalls() > 0).then_some(()));
            tiny::answer(&daemon, "b");
            let refusal = load.join().unwrap();
            assert!(refusal.contains(cause), "{refusal}");
        });
        assert_eq!(daemon.workers(), [daemon.model("b").pid.unwrap()]);
        assert!(daemon.status().devices.iter().all(|it| it.booked == 0));
    }
}

#[test]
fn a_slow_step_is_no_hang() {
    let lent = Lent::start();
    let wire = Wire::to(&lent);
    let daemon = daemon_on(&wire.id());
    let worker = daemon.load("a").pid;
    // The request is one step, whose logits are 1280 bytes.
    wire.set(Flaw::Trickles(200));
    let request = chat("a", json!({ "max_tokens": 1 }));
    let start = Instant::now();
    daemon.api().post(CHAT, &request).json(200);
    assert!(start.elapsed() > HANG + HANG / 2);
    assert_eq!(daemon.model("a").pid, worker);
}

#[test]
fn a_file_that_is_cut_short_or_deleted_is_named_and_waited_for() {
    let daemon = daemon_on("host");
    let path = daemon.site.path("tiny.gguf");
    let whole = fs::read(&path).unwrap();
    let mend_after = |cause| {
        wait_for(cause, || {
            daemon.model("a").reason.filter(|it| it.contains(cause))
        });
        assert!(
            daemon
                .api()
                .post(CHAT, &chat("a", json!({})))
                .error(500)
                .contains(cause)
        );
        fs::write(daemon.site.path("mended"), &whole).unwrap();
        fs::rename(daemon.site.path("mended"), &path).unwrap();
        daemon.wait_for_state("a", ModelState::Ready).pid.unwrap()
    };

    let doomed = keep_busy(&daemon, "a");
    let file = File::options().write(true).open(&path).unwrap();
    file.set_len(whole.len() as u64 / 2).unwrap();
    let error = final_error(doomed);
    assert!(error.contains("cut short"), "{error}");
    let worker = mend_after("cut off");

    fs::remove_file(&path).unwrap();
    tiny::answer(&daemon, "a");
    signal(worker, Signal::SIGKILL);
    mend_after("tiny.gguf does not exist");
}

#[test]
fn a_file_that_is_written_over_never_answers_from_mixed_weights() {
    let daemon = daemon_on("host");
    let [path, other] = ["tiny.gguf", "other.gguf"].map(|name| daemon.site.path(name));
    Spec {
        seed: 1,
        ..tiny::spec()
    }
    .write(&other);
    let (before, worker) = (tiny::answer(&daemon, "a"), daemon.model("a").pid);
    let mut file = File::options().write(true).open(path).unwrap();
    file.write_all(&fs::read(other).unwrap()).unwrap();
    let after = tiny::answer(&daemon, "a");
    assert_ne!(after["choices"], before["choices"]);
    assert_eq!(after["choices"], tiny::answer(&daemon, "b")["choices"]);
    assert_ne!(daemon.model("a").pid, worker);
    assert!(daemon.log().contains("written over"));
}

#[test]
fn no_process_has_a_port_and_no_prompt_is_logged() {
    let site = tiny::site(&table("a"));
    let mut command = site.berthd();
    command.args(["--log", "trace"]);
    let daemon = site.start_with(command);
    let messages = json!([{ "role": "user", "content": "a-private-matter" }]);
    let request = chat("a", json!({ "messages": messages }));
    daemon.api().post(CHAT, &request).json(200);

    let tables = ["tcp", "tcp6", "udp", "udp6"].map(|name| format!("/proc/net/{name}"));
    let tables = tables
        .map(|path| fs::read_to_string(path).unwrap_or_default())
        .concat();
    let inodes = tables
        .lines()
        .filter_map(|row| row.split_whitespace().nth(9));
    let ports: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
    for pid in [daemon.pid(), daemon.model("a").pid.unwrap()] {
        let open = descriptors(pid);
        assert!(open.iter().any(|it| it.starts_with("socket:")));
        assert!(open.iter().all(|it| !ports.contains(it)));
    }
    let log = daemon.log();
    assert!(log.contains("model=\"a\"") && !log.contains("private-matter"));
}

#[test]
fn no_token_follows_a_change_of_one_byte_even_if_the_files_time_is_put_back() {
    let daemon = daemon_on("host");
    let (running, path) = (keep_busy(&daemon, "a"), daemon.site.path("tiny.gguf"));
    let file = File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    file.write_all_at(&[0x55], before.len() - 1000).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    let error = final_error(running);
    assert!(
        error.contains("tiny.gguf") && error.contains("written over"),
        "{error}"
    );
}

#[test]
fn a_load_that_hangs_holds_up_no_model_that_has_room() {
    for limit in [200, BEFORE_THE_WEIGHTS] {
        let lent = Lent::start();
        let wire = Wire::to(&lent);
        wire.set(Flaw::StallsAfter(limit));
        let policy = format!(
            "limits.hang = \"1h\"\npolicies.p.dense = [{:?}]\n",
            wire.id()
        );
        let daemon = tiny::site(&(policy + &table("a") + "policy = \"p\"\n" + &table("b"))).start();
        let _waiting = daemon
            .api()
            .send("POST", CHAT, chat("a", json!({})).to_string().as_bytes());
        wait_for("the stall", || (wire.stalls() > 0).then_some(()));
        tiny::answer(&daemon, "b");
        assert_eq!(daemon.model("a").state, ModelState::Loading);
    }
}

#[test]
fn a_lent_device_that_is_not_listening_is_named() {
    let address = format!("127.0.0.1:{}", free_port());
    let daemon = daemon_on(&format!("rpc://{address}"));
    let message = daemon.ctl(&["load", "a"]).refusal();
    assert!(
        message.contains(&address) && !message.contains("SIGABRT"),
        "{message}"
    );
}

#[test]
fn a_kv_type_that_the_engine_aborts_on_is_refused_by_name_and_never_advised() {
    // As Granite's, this graph is near the engine's limit of nodes without a quantised cache.
    let spec = Spec {
        layers: 24,
        width: 64,
        heads: 1,
        kv_heads: 1,
        ffn: 32,
        experts: 12,
        experts_used: 12,
        context: 65_536,
        ..Spec::moe()
    };
    let site = Site::new(
        "host.budget = \"256MiB\"
         models.quantised = { path = \"m.gguf\", context = 256, kv = \"q8_0\" }
         models.long = { path = \"m.gguf\", context = 40960 }
         models.short = { path = \"m.gguf\", context = 256 }",
    );
    spec.write(site.path("m.gguf"));
    let daemon = site.start();
    let refusal = daemon.ctl(&["load", "quantised"]).refusal();
    assert!(refusal.contains("`kv = \"q8_0\"`"), "{refusal}");
    let refusal = daemon.ctl(&["load", "long"]).refusal();
    assert!(
        refusal.contains("context = ") && !refusal.contains("kv"),
        "{refusal}"
    );
    daemon.load("short");
    assert!(!daemon.log().contains("fatal error"));
}
