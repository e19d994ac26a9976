use std::fs;
use std::path::Path;
use std::time::Duration;

use berth_api::control::RigFile;
use berth_api::folders::Folders;
use berth_plan::{ContextLength, ContextSettings, KvType, Policy, Strategy};
use berth_protocol::{HostKernels, ModelParts, ModelSpec};
use tempfile::TempDir;

use super::*;

const GIB: u64 = 1 << 30;

const EVERY_KEY: &str = r#"
run_dir = "run"
state_dir = "~/state"

[host]
pin_cap = "4G"
budget = "50%"

[limits]
queue = 8
wait = "1s"
stop = "2s"

[devices.big]
id = "01:00.0"
budget = "22GiB"

[policies.split]
dense = ["big", "host"]
hot = ["cuda:1"]
cold = []
dense_strategy = "fill"
hot_strategy = "fill"
hot_budget = "1.5GiB"
cold_min_memory = "8 gb"
pin = "1GiB"
register = false
heat = "frozen"

[models."qwen3.5"]
path = "./models/qwen.gguf"
policy = "split"
context = "max"
parallel = 2
batch = 1024
kv = "q8_0"
threads = 8
kernels = "ggml"
mmap = false
load = "at-start"
idle_unload = "30m"
"#;

fn source(folder: &Path, variables: &[(&str, &str)]) -> Source {
    Source {
        folders: Folders {
            config_file: folder.join("berth.toml"),
            ..Folders::system()
        },
        required: true,
        home: Some("/home/user".into()),
        variables: variables
            .iter()
            .map(|&(name, value)| (name.into(), value.into()))
            .collect(),
    }
}

/// As if `text` were /etc/berth/berth.toml.
fn parse(text: &str) -> Result<Config, ConfigError> {
    source(Path::new("/etc/berth"), &[]).parse(text)
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

#[test]
fn every_key_is_read() {
    let config = parse(EVERY_KEY).unwrap();
    assert_eq!(config.run_dir, Path::new("/etc/berth/run"));
    assert_eq!(config.state_dir, Path::new("/home/user/state"));
    assert_eq!(config.pin_cap, Amount::Bytes(4 * GIB));
    assert_eq!(config.hardware.host_budget, Amount::Percent(50.0));
    let second = Duration::from_secs(1);
    assert_eq!(
        config.limits,
        Limits {
            queue: 8,
            wait: second,
            stop: 2 * second,
            hang: 300 * second,
            slow_request: 60 * second,
            slow_reader: 600 * second
        }
    );
    let devices = &config.hardware.devices;
    assert_eq!(devices["big"].id.to_string(), "0000:01:00.0");
    assert_eq!(devices["big"].budget, Some(Amount::Bytes(22 * GIB)));
    assert_eq!(devices["cuda:1"].id.to_string(), "cuda:1");
    let expected = ModelConfig {
        defaults: Default::default(),
        setup: Setup {
            spec: ModelSpec {
                parts: ModelParts {
                    main: "/etc/berth/models/qwen.gguf".into(),
                },
                settings: ContextSettings {
                    context: ContextLength::Max,
                    parallel: 2,
                    kv: KvType::Q8_0,
                    mmap: false,
                    batch: Some(1024),
                },
                threads: Some(8),
                kernels: HostKernels::Ggml,
            },
            policy_name: Some("split".into()),
            policy: Policy {
                dense: Some(vec!["big".into(), "host".into()]),
                hot: Some(vec!["cuda:1".into()]),
                cold: Some(vec![]),
                dense_strategy: Strategy::Fill,
                hot_strategy: Strategy::Fill,
                hot_budget: Some(3 * GIB / 2),
                cold_min_memory: 8 * GIB,
                pin: None,
            },
            hardware: config.hardware.clone(),
        },
        pinning: Pinning {
            limit: Some(GIB),
            register: false,
            frozen: true,
        },
        load: LoadTrigger::AtStart,
        idle_unload: Some(1800 * second),
    };
    assert_eq!(config.models["qwen3.5"], expected);
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(parse(&saved(EVERY_KEY)), parse(EVERY_KEY));
    let faulty = "[host]\nx = 1\n";
    assert_eq!(parse(&saved(faulty)), parse(faulty));
}

#[test]
fn an_empty_config_has_the_defaults() {
    let config = parse("").unwrap();
    assert_eq!(
        (config.run_dir, config.state_dir),
        ("/run/berth".into(), "/var/lib/berth".into())
    );
    assert_eq!(
        (config.pin_cap, config.hardware.host_budget),
        (Amount::Percent(25.0), Amount::Percent(90.0))
    );
}

#[test]
fn an_error_gives_the_line_the_key_and_the_way_out() {
    for (text, expected) in [
        (
            "[host]\npincap = \"1G\"",
            "2: host.pincap: unknown key. Did you mean `pin_cap`?",
        ),
        (
            "\n[model.a]\npath = \"a\"",
            "2: model: unknown key. Did you mean `models`?",
        ),
        (
            "host = { zzz = 1 }",
            "1: host.zzz: unknown key. Choose from `pin_cap`, `budget`",
        ),
        ("host.pin_cap = 4096", "1: host.pin_cap: 4096 has no unit"),
        ("[host]\npin_cap = 4GiB", "in `pin_cap = 4GiB`"),
        (
            "run_dir =\u{a0}\"a\"",
            "1: TOML does not allow the character '\\u{a0}' here",
        ),
        (
            "run_dir = “a”",
            "1: TOML does not allow the character '“' here",
        ),
        (
            "[models]\npath = \"a\"",
            "2: models.path: expected a table such as [models.NAME]",
        ),
        (
            "[models.qwen3.5]\npath = \"a\"",
            "1: models.qwen3.5: unknown key. A name with a dot needs quotes",
        ),
        ("[models.\"a\\n\"]\npath = \"a\"", "control characters"),
        (
            "[models.a]\npath = \"a\"\nkv = \"Q8_0\"",
            "3: models.a.kv: unknown value \"Q8_0\". Did you mean `q8_0`?",
        ),
        (
            "[models.a]\npath = \"a\"\nbatch = 3",
            "3: models.a.batch: 3 is less than `parallel`, which is 4",
        ),
        (
            "[models.a]\npath = \"a\"\nparallel = 0",
            "3: models.a.parallel: \"0\" is not a whole number from 1",
        ),
        (
            "[models.a]\npath = \"a\"\ncontext = -1",
            "3: models.a.context: \"-1\" is not a context",
        ),
        (
            "[models.a]\npath = \"a\"\nidle_unload = 30",
            "3: models.a.idle_unload: \"30\" is not a time",
        ),
        (
            "[policies.split]\n[models.a]\npath = \"a\"\npolicy = \"spilt\"",
            "4: models.a.policy: no policy is named \"spilt\". Did you mean `split`?",
        ),
        (
            "[policies.p]\nhot = [\"big\"]",
            "2: policies.p.hot: no device is named \"big\"",
        ),
        (
            "[policies.p]\nhot = [1]",
            "2: policies.p.hot: expected a string",
        ),
        (
            "[policies.p]\ndense = [\"host\", \"cuda:0\"]",
            "2: policies.p.dense: \"host\" must come last",
        ),
        (
            "[devices.a]\nbudget = \"1G\"",
            "1: devices.a: `id` is missing",
        ),
        (
            "[devices.a]\nid = \"gpu\"",
            "2: devices.a.id: \"gpu\" is not a device id",
        ),
        (
            "[devices.host]\nid = \"cuda:0\"",
            "1: devices.host: this name stands for",
        ),
        (
            "devices.a.id = \"cuda:0\"\ndevices.b.id = \"CUDA0\"",
            "2: devices.b.id: cuda:0 is named \"a\" already",
        ),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(
            error.starts_with("/etc/berth/berth.toml:") && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn later_layers_win_key_by_key() {
    let folder = folder_with(&[
        (
            "berth.toml",
            "host.pin_cap = \"1G\"\n[models.a]\npath = \"a\"\nparallel = 1\nthreads = 1",
        ),
        ("conf.d/20-b.toml", "models.a.parallel = 3"),
        ("conf.d/10-a.toml", "[models.a]\nparallel = 2\nthreads = 2"),
        ("conf.d/.#lock.toml", "broken"),
        ("conf.d/old.toml.bak", "broken"),
    ]);
    let variables = [
        ("BERTH_HOST__PIN_CAP", "10%"),
        ("BERTH_MODELS__A__MMAP", "false"),
    ];
    let config = source(folder.path(), &variables).read().unwrap();
    let setup = &config.models["a"].setup;
    assert_eq!(config.pin_cap, Amount::Percent(10.0));
    assert_eq!(
        (
            setup.spec.settings.parallel,
            setup.spec.threads,
            setup.spec.settings.mmap
        ),
        (3, Some(2), false)
    );
    assert_eq!(setup.path(), folder.path().join("a"));
}

#[test]
fn an_error_names_the_layer_that_caused_it() {
    let folder = folder_with(&[
        ("berth.toml", "host.budget = \"1G\""),
        ("conf.d/a.toml", "\nhost.budget = 1"),
    ]);
    let error = |variables| {
        source(folder.path(), variables)
            .read()
            .unwrap_err()
            .to_string()
    };
    assert!(error(&[]).contains("conf.d/a.toml:2: host.budget"));
    let variable = error(&[("BERTH_HOST__BUDGET", "lots")]);
    assert!(
        variable.starts_with("BERTH_HOST__BUDGET: host.budget"),
        "{variable}"
    );

    fs::remove_file(folder.path().join("berth.toml")).unwrap();
    assert!(error(&[]).starts_with("cannot read"));
}

#[test]
fn a_rig_is_a_machine_with_default_budgets() {
    let parse = |text: &str| {
        Rig::parse(&RigFile {
            path: "rig.toml".into(),
            text: text.into(),
        })
    };
    let text = "host.memory = \"100G\"\n[devices.a]\nmemory = \"24GB\"\nunified = true\n[policy]\ndense = [\"a\"]";
    let Rig { machine, policy } = parse(text).unwrap();
    assert_eq!(
        (machine.host.budget, machine.host.pin_cap),
        (90 * GIB, 25 * GIB)
    );
    assert_eq!(
        (machine.devices[0].budget, machine.devices[0].unified),
        (23 * GIB, true)
    );
    assert_eq!(policy.dense, Some(vec!["a".into()]));

    let error = |text: &str| parse(text).unwrap_err().to_string();
    assert!(
        error(&text.replace("[\"a\"]", "[\"b\"]"))
            .starts_with("rig.toml:6: policy.dense: no device")
    );
    let with = |line: &str| text.replace("unified = true", line);
    let machine = parse(&with("unified = true\ndedicated = \"16GiB\""))
        .unwrap()
        .machine;
    assert_eq!(machine.devices[0].dedicated, 15 * GIB);
    assert!(error(&with("dedicated = \"16GiB\"")).contains("devices.a.dedicated: only a device"));
    assert!(error(&with("unified = true\ndedicated = \"25GiB\"")).contains("cannot be larger"));
    assert_eq!(error(""), "rig.toml: `host` is missing");
}
