//! `ctl`: what it prints, and how it exits.

use std::fs::{self, File};

use berth_api::{DeviceStatus, ListedModel, ModelOrigin, ModelState, Plan};
use berth_tests::{Lent, MIB, Site, binary, free_port, run};
use serde_json::{Value, json};

use crate::tiny;

#[test]
fn exit_codes_tell_refusal_from_misuse_and_from_no_daemon() {
    let daemon = tiny::site(&tiny::table("granite")).start();
    assert_eq!(daemon.ctl(&["status"]).code, 0);
    assert!(
        daemon
            .ctl(&["load", "granit"])
            .refusal()
            .contains("Did you mean `granite`?")
    );
    let as_json = daemon.ctl(&["--json", "unload", "x"]);
    assert_eq!(as_json.code, 1);
    assert!(
        serde_json::from_str::<Value>(&as_json.stdout).unwrap()["error"]["message"].is_string()
    );
    for wrong in [
        &["load"][..],
        &["frobnicate"],
        &["plan", "granite", "--context", "lots"],
    ] {
        assert_eq!(daemon.ctl(wrong).code, 2, "{wrong:?}");
    }
    let nobody = run(&mut Site::new("").ctl_command(&["status"]));
    assert_eq!(nobody.code, 3);
    assert!(nobody.stderr.contains("control.sock"), "{}", nobody.stderr);
    run(binary("ctl")
        .arg("list")
        .env("BERTH_RUN_DIR", daemon.site.path("run")))
    .success();
}

#[test]
fn a_file_is_loaded_by_its_path_and_then_known_by_its_name() {
    let daemon = tiny::site("").start();
    assert!(
        daemon
            .ctl(&["load", "./tiny.gguf"])
            .success()
            .starts_with("tiny is ready")
    );
    let pid = daemon.model("tiny").pid;
    assert_eq!(daemon.load("tiny.gguf").pid, pid);
    tiny::answer(&daemon, "tiny");
    let listed: Vec<ListedModel> = daemon.ctl_json(&["list"]);
    let size = fs::metadata(daemon.site.path("tiny.gguf")).unwrap().len();
    assert_eq!(
        (listed[0].origin, listed[0].state, listed[0].size),
        (ModelOrigin::File, ModelState::Ready, Some(size))
    );
    assert!(
        daemon
            .ctl(&["load", "other/tiny.gguf"])
            .refusal()
            .contains("another name")
    );
    assert!(
        daemon
            .ctl(&["rm", "tiny"])
            .refusal()
            .contains("was not pulled")
    );

    daemon.ctl(&["unload", "tiny.gguf"]).success();
    assert!(!berth_tests::is_alive(pid.unwrap()));
    assert_eq!(daemon.status().models, []);
    assert!(daemon.site.path("tiny.gguf").exists());
}

#[test]
fn chat_prints_the_answer_alone() {
    let daemon = tiny::daemon();
    let expected = tiny::answer(&daemon, "a")["choices"][0]["message"]["content"].clone();
    let line = format!("{}\n", expected.as_str().unwrap());
    let chat = ["chat", "a", "--temperature", "0", "--max-tokens", "8"];
    let given = daemon.ctl(&[&chat[..], &["hi"]].concat());
    assert!(given.stderr.contains("cut off"));
    assert_eq!(given.success(), line);

    fs::write(daemon.site.path("prompt"), "hi\n").unwrap();
    let piped = File::open(daemon.site.path("prompt")).unwrap();
    assert_eq!(
        run(daemon.site.ctl_command(&chat).stdin(piped)).success(),
        line
    );
    let whole: Value = daemon.ctl_json(&[&chat[..], &["hi"]].concat());
    assert_eq!(whole["choices"][0]["message"]["content"], expected);
}

#[test]
fn chat_prints_reasoning_apart_from_the_answer() {
    let template = include_str!("../data/chatml-tools.jinja");
    let always_reasons = template.replace(" and reasoning_effort is defined", "");
    let daemon = tiny::site(&format!(
        "{}chat_template = {always_reasons:?}",
        tiny::table("a")
    ))
    .start();
    let message = tiny::answer(&daemon, "a")["choices"][0]["message"].take();
    let given = daemon.ctl(&["chat", "a", "--temperature", "0", "--max-tokens", "8", "hi"]);
    let shown = |text: &str| text.replace(|letter: char| !letter.is_ascii_graphic(), "");
    let reasoning = shown(message["reasoning_content"].as_str().unwrap());
    assert!(!reasoning.is_empty() && shown(&given.stderr).contains(&reasoning));
    assert_eq!(given.success(), "\n");
}

#[test]
fn a_plan_loads_nothing_and_may_be_for_a_rig() {
    let daemon = tiny::daemon();
    let here: Plan = daemon.ctl_json(&["plan", "a", "--context", "1024"]);
    assert_eq!(here.context, 1024);
    assert_eq!(daemon.model("a").state, ModelState::Unloaded);

    let rig = daemon.site.path("rig.toml");
    fs::write(&rig, "host.memory = \"8G\"\ndevices.card.memory = \"4G\"").unwrap();
    let there: Plan = daemon.ctl_json(&["plan", "a", "--machine", "rig.toml"]);
    assert_eq!(
        (&*there.devices[0].name, there.devices[0].budget),
        ("card", 3072 * MIB)
    );
    fs::write(&rig, "[host]\nmemroy = \"8G\"").unwrap();
    let refusal = daemon
        .ctl(&["plan", "a", "--machine", "rig.toml"])
        .refusal();
    assert!(
        refusal.contains("rig.toml:2: host.memroy: unknown key. Did you mean `memory`?"),
        "{refusal}"
    );
}

#[test]
fn devices_shows_ids_to_paste_and_what_is_missing() {
    let lent = Lent::start();
    let absent = format!("[devices.gone]\nid = \"rpc://127.0.0.1:{}\"", free_port());
    let daemon = Site::new(&(lent.config("near", "64MiB") + &absent)).start();
    let devices: Vec<DeviceStatus> = daemon.ctl_json(&["devices"]);
    let named = |name| devices.iter().find(|device| device.name == name).unwrap();
    assert_eq!(
        (
            &named("near").id,
            named("near").budget,
            &named("near").missing
        ),
        (&lent.id(), 64 * MIB, &None)
    );
    assert!(named("gone").missing.is_some());
    assert!(daemon.ctl(&["devices"]).success().contains(&lent.id()));
}

#[test]
fn status_has_the_fields_that_scripts_rely_on() {
    let daemon = tiny::daemon();
    tiny::answer(&daemon, "a");
    let status: Value = daemon.ctl_json(&["status"]);
    for field in [
        "pin/cap",
        "pin/used",
        "pin/peak",
        "models/0/pid",
        "models/0/pinned",
        "models/0/pinned_by/engine",
        "models/0/plan/host/total",
    ] {
        assert!(
            status
                .pointer(&format!("/{field}"))
                .is_some_and(Value::is_u64),
            "{field}"
        );
    }
    for field in ["/config_error", "/models/0/hit_rate"] {
        assert_eq!(status.pointer(field), Some(&Value::Null));
    }
    assert_eq!(status["models"][0]["state"], json!("ready"));
    assert_eq!(
        status["host"]["booked"],
        status["models"][0]["plan"]["host"]["total"]
    );
}
