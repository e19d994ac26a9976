//! What a model's table says of its requests: template, sampling and aliases.

use std::fs;

use berth_tests::{Daemon, run, wait_for};
use serde_json::{Value, json};

use crate::tiny::{self, CHAT};

fn ask(daemon: &Daemon, model: &str, extra: Value) -> Value {
    daemon.api().post(CHAT, &tiny::chat(model, extra)).json(200)
}

#[test]
fn sampling_defaults_hold_where_a_request_is_silent() {
    let daemon = tiny::site(&format!("{}temperature = 0", tiny::table("a"))).start();
    let text = |temperature: Value, seed: u32| {
        let extra = json!({ "temperature": temperature, "seed": seed, "max_tokens": 20 });
        ask(&daemon, "a", extra)["choices"][0]["message"].clone()
    };
    assert_eq!(text(Value::Null, 1), text(Value::Null, 2));
    assert_ne!(text(json!(2), 1), text(json!(2), 2));
}

#[test]
fn a_template_comes_from_a_file_or_stands_in_the_config_and_changes_in_place() {
    let table = |template| format!("{}chat_template = '{template}'", tiny::table("a"));
    let site = tiny::site(&table("chat.jinja"));
    fs::write(
        site.path("chat.jinja"),
        "\u{feff}Q:\r\n{{ messages[-1].content }}",
    )
    .unwrap();
    let daemon = site.start();
    let prompt_tokens = || ask(&daemon, "a", json!({}))["usage"]["prompt_tokens"].clone();
    assert_eq!(prompt_tokens(), "Q:\nhi".len());
    let worker = daemon.model("a").pid;

    fs::write(
        daemon.site.path("chat.jinja"),
        "{{ messages[-1].content }}?",
    )
    .unwrap();
    wait_for("the new template", || {
        (prompt_tokens() == "hi?".len()).then_some(())
    });
    daemon
        .site
        .write_config(&table("{{ messages[-1].content }}"));
    daemon.ctl(&["reload"]).success();
    assert_eq!(prompt_tokens(), "hi".len());
    assert_eq!(daemon.model("a").pid, worker);
}

#[test]
fn an_alias_reaches_the_same_worker_from_clients_and_from_ctl() {
    let daemon = tiny::site(&format!(
        "{}aliases = ['gpt-4o', 'org/a:latest']",
        tiny::table("a")
    ))
    .start();
    assert_eq!(daemon.load("org/a:latest").name, "a");
    assert_eq!(ask(&daemon, "gpt-4o", json!({}))["model"], "gpt-4o");
    assert_eq!(daemon.status().models.len(), 1);
    assert!(daemon.model("a").tokens > 0);
}

#[test]
fn a_faulty_setting_is_named_with_its_line() {
    for (line, expected) in [
        ("temperature = 7", "temperature: 7 is not from 0 to 2"),
        (
            "aliases = ['a']",
            "aliases: \"a\" is a name of the model \"a\" already",
        ),
        ("chat_template = 'chatml'", "chat_template: cannot read"),
        (
            "chat_template = '{{ .Prompt }}'",
            "chat_template: this is not a Jinja chat template",
        ),
    ] {
        let site = tiny::site(&format!("{}{line}", tiny::table("a")));
        let problem = run(site.berthd().arg("check")).refusal();
        assert!(
            problem.contains(&format!("berth.toml:7: models.a.{expected}")),
            "{problem}"
        );
    }
}
