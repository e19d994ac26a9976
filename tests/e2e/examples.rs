//! The configs and the template in `etc/`.

use std::fs;
use std::path::{Path, PathBuf};

use berth_tests::{Daemon, GRANITE, Site, binary, real_model, run};
use serde_json::{Value, json};

use crate::tiny::{CHAT, chat};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
fn assert_valid(config: &Path) {
    let verdict = run(binary("berthd").arg("check").arg("--config").arg(config)).success();
    assert!(verdict.contains("is valid"), "{verdict}");
}

#[test]
fn each_rig_has_a_valid_example() {
    let rigs: Vec<_> = fs::read_dir(project("tests/rigs")).unwrap().collect();
    assert!(!rigs.is_empty());
    for rig in rigs {
        assert_valid(&project("etc/examples").join(rig.unwrap().file_name()));
    }
}

#[test]
fn the_default_config_is_valid_and_so_are_its_commented_keys() {
    let path = project("etc/berth.toml");
    assert_valid(&path);
    let text = fs::read_to_string(path).unwrap();
    let (_introduction, keys) = text.split_once("\n\n").unwrap();
    let uncommented = format!("\n{keys}").replace("\n# ", "\n");
    assert!(uncommented.contains("\n[models."));
    assert_valid(&Site::new(&uncommented).path("berth.toml"));
}

#[test]
#[ignore = "needs Granite"]
fn granite_calls_a_tool_of_its_own_accord_and_uses_the_result() {
    let (path, template) = (
        real_model(GRANITE, "Q4_K_M"),
        project("etc/examples/granite-3.1-tools.jinja"),
    );
    let daemon = Daemon::start(&format!(
        "models.g = {{ path = {path:?}, chat_template = {template:?}, context = 1024, threads = 1 }}"
    ));
    let tool = json!({
        "name": "get_weather",
        "description": "Gives the current weather in a city",
        "parameters": { "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] },
    });
    let ask = |messages: Value| {
        let extra = json!({ "messages": messages, "tools": [{ "type": "function", "function": tool }], "max_tokens": 60 });
        daemon.api().post(CHAT, &chat("g", extra)).json(200)["choices"][0].take()
    };
    let question = json!({ "role": "user", "content": "What is the weather in Oslo right now?" });
    let calling = ask(json!([question]));
    assert_eq!(calling["finish_reason"], "tool_calls", "{calling}");
    let call = &calling["message"]["tool_calls"][0];
    let arguments: Value =
        serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
    assert_eq!(arguments, json!({ "city": "Oslo" }));

    let result =
        json!({ "role": "tool", "tool_call_id": call["id"], "content": "17 degrees and foggy" });
    let answer = ask(json!([question, calling["message"], result]));
    assert!(
        answer["message"]["content"]
            .as_str()
            .is_some_and(|text| text.contains("17")),
        "{answer}"
    );
}
