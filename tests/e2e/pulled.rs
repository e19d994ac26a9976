//! `ctl pull`, and what pulled models answer.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Command, Stdio};

use berth_api::{ListedModel, StoredModel};
use berth_store::ModelFiles;
use berth_store::gguf::TensorType;
use berth_tests::hub::{Fault, Hub, REPO};
use berth_tests::{Daemon, GRANITE, SMOLLM2, real_model, run, wait_for};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::import::tiny;
use crate::pull::model;

const TOLERANCE: f64 = 0.05;

#[derive(Deserialize)]
struct Case {
    request: Value,
    prompt_tokens: u64,
    /// Rounding to F16 makes a router choose another expert, and moves transformers' own answer by
    /// more than the tolerance. Such a case is held to its token count and its likeliest tokens.
    #[serde(default)]
    near_tie: bool,
    top: BTreeMap<String, f64>,
}

pub fn pull_command(daemon: &Daemon, hub: &Hub, quant: &str) -> Command {
    let mut command = daemon
        .site
        .ctl_command(&["--json", "pull", &format!("{REPO}:{quant}")]);
    command
        .env("HF_ENDPOINT", &hub.url)
        .env("HF_TOKEN", "hf_secret");
    // Naming a proxy and exempting everything keeps the machine's own proxy out of it.
    command.env("ALL_PROXY", &hub.url).env("NO_PROXY", "*");
    command
}

fn pull(daemon: &Daemon, hub: &Hub, quant: &str) -> StoredModel {
    serde_json::from_str(&run(&mut pull_command(daemon, hub, quant)).success()).unwrap()
}

/// The prompt's token count, and the likeliest next tokens.
fn next_tokens(daemon: &Daemon, model: &str, mut request: Value) -> (u64, BTreeMap<String, f64>) {
    request["model"] = model.into();
    request["max_tokens"] = 1.into();
    request["temperature"] = 0.into();
    let chat = request["messages"].is_array();
    if chat {
        request["logprobs"] = true.into();
    }
    request[if chat { "top_logprobs" } else { "logprobs" }] = 10.into();
    let answer = daemon
        .api()
        .post(
            if chat {
                "/v1/chat/completions"
            } else {
                "/v1/completions"
            },
            &request,
        )
        .json(200);
    let logprobs = &answer["choices"][0]["logprobs"];
    let top = match logprobs["content"][0]["top_logprobs"].as_array() {
        Some(top) => top
            .iter()
            .map(|each| {
                (
                    each["token"].as_str().unwrap().to_owned(),
                    each["logprob"].as_f64().unwrap(),
                )
            })
            .collect(),
        None => serde_json::from_value(logprobs["top_logprobs"][0].clone()).unwrap(),
    };
    (answer["usage"]["prompt_tokens"].as_u64().unwrap(), top)
}

fn assert_answers_as_transformers(daemon: &Daemon, model: &str, reference: &str) {
    let mut cases: BTreeMap<String, Vec<Case>> =
        serde_json::from_str(include_str!("../data/transformers.json")).unwrap();
    for case in cases.remove(reference).unwrap() {
        let (prompt_tokens, top) = next_tokens(daemon, model, case.request.clone());
        assert_eq!(prompt_tokens, case.prompt_tokens, "{}", case.request);
        let mut worst = 0f64;
        for (token, expected) in &case.top {
            let error = top
                .get(token)
                .map_or(f64::INFINITY, |got| (got - expected).abs());
            assert!(
                error <= TOLERANCE || (case.near_tie && error.is_finite()),
                "{}: {token:?} should have {expected} in {top:?}",
                case.request
            );
            worst = worst.max(error);
        }
        println!("{reference}: {worst:.4} from transformers");
    }
}

fn assert_real_model_answers_as_transformers(repository: &str, reference: &str) {
    let path = real_model(repository, "F16");
    let daemon = Daemon::start(&format!(
        "[models.m]\npath = {}\ncontext = 512\n",
        json!(path)
    ));
    assert_answers_as_transformers(&daemon, "m", reference);
}

#[test]
fn smollm2_answers_as_transformers() {
    assert_real_model_answers_as_transformers(SMOLLM2, "smollm2");
}

#[test]
#[ignore = "needs Granite"]
fn granite_answers_as_transformers() {
    assert_real_model_answers_as_transformers(GRANITE, "granite");
}

#[test]
fn tiny_imports_answer_as_transformers() {
    for reference in ["tiny-llama", "tiny-granite"] {
        let daemon = Daemon::start("");
        let stored = pull(&daemon, &tiny(reference), "F16");
        assert_answers_as_transformers(&daemon, &stored.name, reference);
    }
}

#[test]
fn an_import_is_refused_cleanly_or_quantised_by_the_engine() {
    let (daemon, hub) = (Daemon::start(""), tiny("tiny-granite"));
    let error = run(&mut pull_command(&daemon, &hub, "Q9")).refusal();
    assert!(
        error.contains("\"Q9\"")
            && error.contains("Q4_K_M")
            && hub.downloads(".safetensors").is_empty(),
        "{error}"
    );

    // What a failed pull has fetched is not listed, and can still be removed.
    hub.state()
        .files
        .get_mut("model.safetensors")
        .unwrap()
        .pop();
    let error = run(&mut pull_command(&daemon, &hub, "F16")).refusal();
    assert!(error.contains("`ctl rm tiny`"), "{error}");
    daemon.ctl(&["rm", "tiny"]).success();
    assert!(!daemon.site.path("state/models/tiny").exists());

    let stored = pull(&daemon, &tiny("tiny-granite"), "q8_0");
    let files = ModelFiles::open(&stored.path).unwrap();
    let kinds = ["ffn_up_exps", "ffn_gate_inp"]
        .map(|name| files.tensor(&format!("blk.0.{name}.weight")).unwrap().kind);
    assert_eq!(kinds, [TensorType::Q8_0, TensorType::F32]);
    assert_eq!(
        next_tokens(&daemon, &stored.name, json!({"prompt": "The"}))
            .1
            .len(),
        10
    );
}

#[test]
fn a_pull_ends_with_its_ctl_and_the_next_goes_on_from_there() {
    let (daemon, hub) = (Daemon::start(""), Hub::empty());
    hub.put("tiny-Q8_0.gguf", model(0));
    hub.state().token = Some("hf_secret".into());
    hub.state().faults.push_back(Fault::Stall(50_000));
    let mut ctl = pull_command(&daemon, &hub, "Q8_0")
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let folder = daemon.site.path("state/models/tiny");
    wait_for("the first bytes", || {
        let first = |folder| fs::read_dir(folder).ok()?.next()?.ok();
        let part = first(first(folder.join("partial"))?.path())?;
        (part.metadata().ok()?.len() == 50_000).then_some(())
    });
    assert!(daemon.ctl_json::<Vec<ListedModel>>(&["list"]).is_empty());
    ctl.kill().unwrap();
    ctl.wait().unwrap();
    wait_for("the pull to end", || {
        fs::File::open(&folder).unwrap().try_lock().ok()
    });

    let stored = pull(&daemon, &hub, "Q8_0");
    assert!(fs::read(&stored.path).unwrap() == model(0));
    assert_eq!(hub.downloads("/cache/tiny-Q8_0.gguf"), [0, 50_000]);
    assert!(!daemon.log().contains("hf_secret"));
    daemon.ctl(&["rm", "tiny"]).success();
    assert!(!folder.exists());
}

#[test]
fn a_pull_keeps_the_file_that_the_config_names_and_a_table_without_a_path_follows_it() {
    let (daemon, hub) = (Daemon::start("models.tiny.context = 512"), Hub::empty());
    let pull_seed = |seed| {
        hub.put("tiny-Q8_0.gguf", model(seed));
        pull(&daemon, &hub, "Q8_0").path
    };
    let first = pull_seed(0);
    assert_eq!(daemon.load("tiny").plan.unwrap().context, 512);
    daemon.site.write_config(&format!(
        "models.tiny.context = 768\nmodels.named.path = {first:?}"
    ));
    daemon.ctl(&["reload"]).success();

    let [second, third] = [1, 2].map(pull_seed);
    assert_eq!(
        [first, second, third].map(|path| path.exists()),
        [true, false, true]
    );
    daemon.load("named");
    assert_eq!(daemon.load("tiny").plan.unwrap().context, 768);
}
