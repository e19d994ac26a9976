//! Several real workers against one ledger.

use std::{fs, thread};

use berth_api::{ModelState, Plan};
use berth_test_models::Spec;
use berth_tests::{Daemon, Lent, Site, free_port, is_alive, wait_for};
use serde_json::json;

use crate::tiny::{self, CHAT, chat, keep_busy, table};

/// Most of its bytes are its KV cache, so that it is planned at much the size that it has.
fn with_layers(layers: u32) -> Spec {
    Spec {
        layers,
        kv_heads: 4,
        ..tiny::spec()
    }
}

/// A daemon whose host has room for so many models like `a`, and a half.
fn with_room_for(count: u64, config: &str) -> Daemon {
    let config = config.replace("\"max\"", "16384");
    let site = Site::new(&config);
    with_layers(8).write(site.path("tiny.gguf"));
    let daemon = site.start();
    let each = daemon.ctl_json::<Plan>(&["plan", "a"]).host.total;
    let budget = each * count + each / 2;
    daemon
        .site
        .write_config(&format!("host.budget = \"{budget}B\"\n{config}"));
    daemon.ctl(&["reload"]).success();
    daemon
}

fn ready(daemon: &Daemon) -> Vec<String> {
    let status = daemon.status();
    assert!(status.host.booked <= status.host.budget);
    let ready = status
        .models
        .into_iter()
        .filter(|model| model.state == ModelState::Ready);
    ready.map(|model| model.name).collect()
}

#[test]
fn the_least_recently_used_model_makes_room() {
    let daemon = with_room_for(2, &["a", "b", "c"].map(table).concat());
    for model in ["a", "b", "a"] {
        tiny::answer(&daemon, model);
    }
    let evicted = daemon.model("b").pid.unwrap();
    tiny::answer(&daemon, "c");
    assert_eq!(ready(&daemon), ["a", "c"]);
    assert!(!is_alive(evicted));
}

#[test]
fn a_lower_budget_keeps_as_many_models_as_it_holds() {
    let tables = table("a") + &table("b");
    let daemon = with_room_for(2, &tables);
    let each = daemon.load("a").plan.unwrap().host.total;
    daemon.load("b");
    let budget = format!("host.budget = \"{}B\"\n", each + each / 2);
    daemon
        .site
        .write_config(&(budget + &tables.replace("\"max\"", "16384")));
    daemon.ctl(&["reload"]).success();
    wait_for("one model to be left", || {
        let states: Vec<_> = daemon
            .status()
            .models
            .iter()
            .map(|model| model.state)
            .collect();
        (states.contains(&ModelState::Ready) && states.contains(&ModelState::Unloaded))
            .then_some(())
    });
    assert_eq!(ready(&daemon).len(), 1);
}

#[test]
fn a_broken_or_hopeless_model_evicts_nothing() {
    let broken = table("broken").replace("tiny", "broken");
    let hopeless = table("hopeless").replace("tiny", "deep");
    let daemon = with_room_for(1, &(table("a") + &broken + &hopeless));
    fs::write(daemon.site.path("broken.gguf"), "GGUF").unwrap();
    with_layers(24).write(daemon.site.path("deep.gguf"));
    let healthy = daemon.load("a").pid;
    daemon
        .api()
        .post(CHAT, &chat("broken", json!({})))
        .error(500);
    let shortfall = daemon.ctl(&["load", "hopeless"]).refusal();
    assert!(
        shortfall.contains("the host needs") && shortfall.contains("context ="),
        "{shortfall}"
    );
    assert_eq!(daemon.model("a").pid, healthy);
}

#[test]
fn a_model_with_an_unknown_tokenizer_evicts_nothing() {
    let daemon = with_room_for(1, &(table("a") + &table("odd").replace("tiny", "odd")));
    let mut bytes = fs::read(daemon.site.path("tiny.gguf")).unwrap();
    let key = b"tokenizer.ggml.model";
    let at = bytes.windows(key.len()).position(|it| it == key).unwrap();
    // After the key come the value's type and its length.
    bytes[at + key.len() + 12] = b'?';
    fs::write(daemon.site.path("odd.gguf"), bytes).unwrap();
    let refuses = |command| {
        let refusal = daemon.ctl(&[command, "odd"]).refusal();
        assert!(refusal.contains("unknown tokenizer"), "{refusal}");
    };
    refuses("plan");
    refuses("load");
    let healthy = daemon.load("a").pid;
    refuses("load");
    assert_eq!(daemon.model("a").pid, healthy);
    assert!(!daemon.log().contains("dummy tokens"));
}

#[test]
fn a_model_that_is_kept_busy_drains_for_another() {
    let daemon = with_room_for(
        1,
        &format!("limits.wait = \"200ms\"\n{}{}", table("a"), table("b")),
    );
    let mut running = keep_busy(&daemon, "a");
    thread::scope(|scope| {
        let other = scope.spawn(|| tiny::answer(&daemon, "b"));
        assert_eq!(
            daemon
                .wait_for_state("a", ModelState::Draining)
                .reason
                .unwrap(),
            "b needs its room"
        );
        scope.spawn(|| tiny::answer(&daemon, "a"));
        wait_for("the next request for a to wait", || {
            (daemon.model("a").queued == 1).then_some(())
        });
        assert!(running.nth(100).unwrap()["choices"].is_array());
        assert!(!other.is_finished());
        drop(running);
    });
    assert_eq!(ready(&daemon), ["a"]);
}

#[test]
fn a_lent_device_is_waited_for_and_serves_one_model_at_a_time() {
    let port = free_port();
    let on_it = |name| table(name).replace("\"max\"", "256") + "policy = \"far\"\n";
    let config = format!(
        "limits.wait = \"200ms\"\ndevices.far.id = \"rpc://127.0.0.1:{port}\"\npolicies.far.dense = [\"far\"]\n{}{}",
        on_it("a"),
        on_it("b"),
    );
    let daemon = tiny::site(&config).start();
    let refusal = daemon.api().post(CHAT, &chat("a", json!({}))).error(503);
    assert!(refusal.contains("waiting for device \"far\""), "{refusal}");
    assert_eq!(
        (daemon.model("a").state, daemon.model("a").pid),
        (ModelState::Waiting, None)
    );

    let _lent = Lent::start_on(port);
    let plan = daemon.wait_for_state("a", ModelState::Ready).plan.unwrap();
    assert_eq!(
        (&*plan.devices[0].name, &*plan.devices[0].layers),
        ("far", &[0][..])
    );
    assert!(!daemon.ctl(&["devices"]).success().contains("missing"));
    tiny::answer(&daemon, "b");
    assert_eq!(ready(&daemon), ["b"]);
}
