//! Real models' headers, planned by `ctl plan` for machines that are only described.

use std::fs;
use std::path::Path;

use berth_api::{Place, Plan};
use berth_test_models::{Spec, hollow};
use berth_tests::{Daemon, MIB, Output};

const GIB: u64 = 1 << 30;

fn rig(name: &str) -> String {
    let rigs = Path::new(env!("CARGO_MANIFEST_DIR")).join("rigs");
    fs::read_to_string(rigs.join(format!("{name}.toml"))).unwrap()
}

fn run_plan(shape: &str, rig: &str, options: &[&str]) -> Output {
    let daemon = Daemon::start("");
    let model = hollow(shape, daemon.site.path(""));
    fs::write(daemon.site.path("rig.toml"), rig).unwrap();
    let plan = ["plan", model.to_str().unwrap(), "--machine", "rig.toml"];
    daemon.ctl(&[&plan, options].concat())
}

fn plan_at(shape: &str, rig: &str, context: &str) -> Plan {
    let json = run_plan(shape, rig, &["--json", "--context", context]).success();
    let plan: Plan = serde_json::from_str(&json).unwrap();
    for place in plan.devices.iter().chain([&plan.host]) {
        assert!(
            place.total == place.sum() && place.total <= place.budget,
            "{place:?}"
        );
    }
    plan
}

fn plan(shape: &str, rig: &str) -> Plan {
    plan_at(shape, rig, "32768")
}

fn device<'a>(plan: &'a Plan, name: &str) -> &'a Place {
    let mut devices = plan.devices.iter();
    devices.find(|place| place.name == name).unwrap()
}

#[test]
fn unequal_layers_fill_equal_cards_equally() {
    let plan = plan("nemotron-super-49b", &rig("two-3090"));
    let (a, b) = (device(&plan, "a"), device(&plan, "b"));
    assert!(a.total.abs_diff(b.total) <= 256 * MIB, "{plan:?}");
    assert!(a.total.abs_diff(16750 * MIB) <= 256 * MIB, "{plan:?}");
    assert_eq!(a.layers, (0..=29).collect::<Vec<_>>());
    assert_eq!(b.layers, (30..80).collect::<Vec<_>>());
    assert_eq!(a.state + b.state, 6272 * MIB);
    assert!(a.compute > 0 && b.compute > 0);
}

#[test]
fn the_largest_context_holds_when_it_is_asked_for() {
    let rig = rig("two-3090");
    let largest = plan_at("nemotron-super-49b", &rig, "max").context;
    assert!(largest > 95_000, "{largest}");
    let exact = plan_at("nemotron-super-49b", &rig, &largest.to_string());
    assert_eq!(exact.context, largest);
    let longer = (largest + 1024).to_string();
    run_plan("nemotron-super-49b", &rig, &["--context", &longer]).refusal();
}

#[test]
fn a_pool_of_five_shares_the_experts_evenly() {
    let plan = plan("qwen3.5-35b-a3b", &rig("six-cards"));
    let (dense, others) = plan.devices.split_first().unwrap();
    assert_eq!((dense.name.as_str(), dense.layers.len()), ("gpu0", 40));
    assert_eq!((dense.hot, dense.cold, plan.host.cold), (0, 0, 0));
    assert_eq!(others.len(), 5);
    assert!(others.iter().all(|place| place.expert_layers.len() == 8));
    let totals = || others.iter().map(|place| place.total);
    assert!(totals().max().unwrap() - totals().min().unwrap() <= 76 * MIB);
}

#[test]
fn a_small_card_gets_hot_experts_and_no_cold_ones() {
    const EXPERT: u64 = 2016 * MIB / 256;
    let plan = plan("deepseek-v4-flash", &rig("halo-and-7900"));
    let (halo, card) = (device(&plan, "halo"), device(&plan, "rx7900"));
    assert!((11700 * MIB - EXPERT..=11700 * MIB).contains(&card.hot));
    assert_eq!((card.cold, halo.cold), (0, 43 * 256 * EXPERT));
    let why = |note: &String| note.contains("rx7900") && note.contains("cold_min_memory");
    assert!(plan.notes.iter().any(why), "{:?}", plan.notes);
    assert!((plan.host.budget + halo.total).abs_diff(128 * GIB * 9 / 10) < MIB);
}

#[test]
fn a_model_larger_than_cards_and_ram_leaves_only_its_table_on_disk() {
    let plan = plan("qwen3.8-flash-next", &rig("gaming-pc"));
    // Beside the checkpoints, a larger batch would push experts to disk.
    assert_eq!((plan.devices.len(), plan.batch), (2, 512));
    for card in &plan.devices {
        assert!(
            card.budget - card.total < 16 * MIB
                && card.hot > 8 * GIB
                && card.expert_layers.is_empty(),
            "{card:?}"
        );
    }
    assert_eq!(plan.host.mapped.div_ceil(MIB), 27466);
    let hot: u64 = plan.devices.iter().map(|card| card.hot).sum();
    assert_eq!(hot + plan.host.cold, 51000 * MIB);
    assert_eq!(plan.pin, 4 * GIB);
}

#[test]
fn sizes_agree_with_the_engines_published_log() {
    let rig = "[host]\nmemory = \"32GiB\"\n[devices.gpu]\nmemory = \"24GiB\"\n";
    let plan = plan("gpt-oss-20b", rig);
    let gpu = device(&plan, "gpu");
    assert_eq!((gpu.weights + gpu.hot) / MIB, 10949);
    assert_eq!((gpu.layers.len(), gpu.expert_layers.len()), (24, 24));
}

#[test]
fn a_refusal_names_the_device_and_advice_that_works() {
    let rig = "[host]\nmemory = \"32GiB\"\n[devices.big]\nmemory = \"4GiB\"\n\
               [policy]\ndense = [\"big\"]\nhot = []\n";
    let refusal = run_plan("gpt-oss-20b", rig, &["--context", "131072"]).refusal();
    assert!(refusal.contains("device \"big\" needs"), "{refusal}");
    assert!(
        refusal.contains("has 3.0 GiB") && refusal.contains("kv = \"q4_0\""),
        "{refusal}"
    );
    let (_, advice) = refusal.split_once("context = ").unwrap();
    let context = advice.split(',').next().unwrap();
    let plan = plan_at("gpt-oss-20b", rig, context);
    assert!(plan.devices[0].budget - plan.devices[0].total < 32 * MIB);
}

#[test]
fn a_drawn_plan_shows_bars_layers_and_reasons() {
    let drawn = run_plan(
        "nemotron-super-49b",
        &rig("two-3090"),
        &["--context", "32768"],
    )
    .success();
    for part in [
        "[WWW",
        "WSS",
        "layers 0-29",
        "layers 30-79; the output",
        "by their bytes",
    ] {
        assert!(drawn.contains(part), "{drawn}");
    }
}

#[test]
fn a_split_model_is_sized_by_all_its_shards() {
    let daemon = Daemon::start("");
    let plan = |path: &Path| daemon.ctl(&["--json", "plan", path.to_str().unwrap()]);
    let host = |path: &Path| {
        serde_json::from_str::<Plan>(&plan(path).success())
            .unwrap()
            .host
    };
    let whole = Spec::moe().write(daemon.site.path("whole.gguf"));
    let split = Spec {
        shards: 3,
        bare_first_shard: true,
        ..Spec::moe()
    };
    let first = split.write(daemon.site.path("split.gguf"));
    assert_eq!(host(&first).total, host(&whole).total);

    let last = "split-00003-of-00003.gguf";
    fs::remove_file(daemon.site.path(last)).unwrap();
    let refusal = plan(&first).refusal();
    assert!(refusal.contains(last), "{refusal}");
}

/// Spreading this model's attention would cost it flash attention, and gigabytes with that.
#[test]
fn the_largest_context_does_not_cost_the_cards() {
    let with_ram = rig("gaming-pc").replace("memory = \"32GiB\"", "memory = \"128GiB\"");
    let plan = plan_at("deepseek-v4-flash", &with_ram, "max");
    assert!(plan.context > 200_000, "{plan:?}");
    assert!(
        plan.host.layers.is_empty() && plan.devices.len() == 2,
        "{plan:?}"
    );
}

#[test]
fn the_largest_context_puts_no_more_experts_on_disk() {
    let [default, max] =
        ["16384", "max"].map(|it| plan_at("deepseek-v4-flash", &rig("gaming-pc"), it));
    assert!(default.host.mapped > 0 && max.context >= default.context);
    assert!(max.host.mapped <= default.host.mapped + 64 * MIB, "{max:?}");
}

#[test]
fn unified_memory_and_the_pins_fit_in_ram_and_a_carve_out_is_used() {
    let rig = |ram: &str, more: &str| {
        format!(
            "host.memory = \"{ram}\"\n[devices.halo]\nmemory = \"96GiB\"\nunified = true\n{more}"
        )
    };
    let shared = plan("deepseek-v4-flash", &rig("96GiB", ""));
    assert!(shared.host.mapped > 0 && shared.devices[0].total + shared.pin <= 96 * GIB * 9 / 10);
    let carved = plan("deepseek-v4-flash", &rig("32GiB", "dedicated = \"96GiB\""));
    assert_eq!(
        (carved.devices[0].expert_layers.len(), carved.host.mapped),
        (43, 0)
    );
}
