//! Runs ggml's real CUDA back end over a stand-in for a card, and holds its counts to their targets.
//! No kernel runs, so this shows nothing about numbers or time.

mod counts;
mod subjects;

use berth_api::{DeviceStatus, Plan, size_text};
use berth_test_models::{Family, Shape, Spec};
use berth_tests::{MIB, Site, wait_for};
use clap::{Args, ValueEnum};
use tempfile::TempDir;

use self::subjects::Counted;
use crate::Result;
use crate::model::Model;
use crate::shapes::{QWEN_LAYERS, qwen_shape};
use crate::table::row;

const PROMPT: usize = 2048;
/// The wait for a step's logits, which any engine has.
const LAST_WAIT: f64 = 1.0;

#[derive(Args)]
pub struct Options {
    /// [default: all]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The probe, the self-check and two cards
    Cards,
    /// Every generated family
    Families,
    /// Real models' shapes
    Shapes,
}

pub fn run(options: &Options) -> Result<()> {
    let wants = |part| options.parts.is_empty() || options.parts.contains(&part);
    if wants(Part::Cards) {
        free_memory_is_measured_without_a_context();
        the_self_check_finds_a_card_that_computes_nothing();
        two_cards()?;
    }
    if wants(Part::Families) {
        families()?;
    }
    if wants(Part::Shapes) {
        shapes()?;
    }
    println!("Every count is within its target.");
    Ok(())
}

fn config(budget: &str, policy: &str) -> String {
    format!(
        "devices.gpu = {{ id = \"cuda:0\", budget = \"{budget}\" }}\npolicies.bench = {{ dense = [\"gpu\"]{policy} }}"
    )
}

fn print_heads(title: &str) {
    let heads = [
        "launches",
        "blocks",
        "for experts",
        "uploaded",
        "| launches",
        "graphs",
        "waits",
        "pinned copies",
        "pageable",
    ];
    println!(
        "\n{}",
        row(&format!("{title}: a prompt's token | a decoded one"), heads)
    );
}

fn print(
    label: &str,
    Counted {
        prefill, decode, ..
    }: &Counted,
) {
    let number = |count: f64| format!("{count:.1}");
    let of_prompt = [prefill.launches, prefill.blocks, prefill.expert_blocks].map(number);
    let of_decoding = [
        decode.launches,
        decode.graph_launches,
        decode.waits,
        decode.pinned_copies,
        decode.pageable_copies,
    ];
    let uploaded = [size_text(prefill.uploaded_bytes as u64)];
    println!(
        "{}",
        row(
            label,
            [&of_prompt[..], &uploaded, &of_decoding.map(number)].concat()
        )
    );
}

/// What holds for every model that berth decodes with a cache. `own_waits` are those that it has
/// without one.
fn assert_decodes_well(model: &Model, counted: &Counted, plan: &Plan, own_waits: f64) {
    let whole: usize = plan.devices.iter().map(|it| it.expert_layers.len()).sum();
    let (decode, cached) = (counted.decode, model.layers as usize - whole);
    assert!(decode.waits <= cached as f64 + own_waits, "{decode:?}");
    assert!(decode.pageable_copies == 0.0, "{decode:?}");
}

fn shapes() -> Result<()> {
    let qwen = qwen_shape(QWEN_LAYERS).shape();
    let others = ["gpt-oss-20b", "qwen3.5-35b-a3b"].map(|name| (name, Shape::named(name)));
    for (name, shape) in [("qwen3-30b-a3b", qwen)].into_iter().chain(others) {
        let folder = TempDir::new()?;
        let model = &Model::hollow(&shape, folder.path())?.with_room_for(PROMPT);
        print_heads(name);
        let plain = subjects::plain(model, 512, PROMPT)?;
        print("The plain engine, batches of 512", &plain);
        print(
            "The plain engine, one batch",
            &subjects::plain(model, PROMPT as u32, PROMPT)?,
        );
        for (label, budget, percent) in [
            ("8 GiB", "7GiB", None),
            ("24 GiB", "23GiB", Some(70)),
            ("24 GiB", "23GiB", Some(94)),
        ] {
            let limit = percent.map(|it| {
                format!(
                    ", hot_budget = \"{}MiB\"",
                    model.expert_bytes / MIB * it / 100
                )
            });
            let (counted, plan) =
                subjects::berth(model, &config(budget, &limit.unwrap_or_default()), PROMPT);
            let hot = plan.devices[0].hot;
            print(
                &format!(
                    "berth, {label}, {}% hot, batch {}",
                    (100 * hot).div_ceil(model.expert_bytes),
                    plan.batch
                ),
                &counted,
            );
            assert_decodes_well(model, &counted, &plan, LAST_WAIT);
            assert!(percent != Some(94) || counted.decode.waits <= 16.0);
            assert!(counted.prefill.expert_blocks <= 2.0 * plain.prefill.expert_blocks);
            assert!(counted.prefill.blocks <= 2.0 * plain.prefill.blocks);
            // One batch takes the whole prompt, so no expert is streamed twice. Embeddings and masks
            // cross too.
            let for_cache =
                counted.cache_uploads * model.expert_bytes / (model.layers * model.experts);
            let uploaded = (counted.prefill.uploaded_bytes * PROMPT as f64) as u64;
            assert!(
                plan.batch as usize >= PROMPT
                    && uploaded <= model.expert_bytes - hot + for_cache + 128 * MIB,
                "{uploaded}, with {for_cache} for the cache"
            );
        }
    }
    Ok(())
}

fn families() -> Result<()> {
    print_heads("Half cached");
    for family in Family::WITH_EXPERTS {
        let (folder, spec) = (
            TempDir::new()?,
            Spec {
                experts: 32,
                ..Spec::small(family)
            },
        );
        let model = &Model::hollow(&spec.shape(), folder.path())?;
        print(
            &format!("{family:?}, the plain engine"),
            &subjects::plain(model, 64, 64)?,
        );
        let limit = format!(", hot_budget = \"{}KiB\"", model.expert_bytes >> 11);
        let (counted, plan) = subjects::berth(model, &config("7GiB", &limit), 64);
        print(&format!("{family:?}, berth"), &counted);
        // The engine runs some of this one's own operations on the host.
        let own_waits = match family {
            Family::DeepSeek4 => {
                let (whole, plan) = subjects::berth(model, &config("7GiB", ""), 64);
                print(&format!("{family:?}, whole on the card"), &whole);
                assert_eq!(plan.host.cold, 0);
                whole.decode.waits
            }
            _ => LAST_WAIT,
        };
        assert_decodes_well(model, &counted, &plan, own_waits);
        assert_eq!(
            plan.devices[0].hot == 0,
            family == Family::Mistral4,
            "{plan:#?}"
        );
    }
    Ok(())
}

fn free_memory_is_measured_without_a_context() {
    for (taken, budget) in [(0, 23 << 10), (2 << 10, 21 << 10), ((24 << 10) - 100, 0)] {
        let site = Site::new("");
        let mut berthd = site.berthd();
        berthd.env("TAKEN_MIB", taken.to_string());
        let daemon = site.start_with(berthd);
        let card = wait_for("the probe", || {
            daemon.ctl_json::<Vec<DeviceStatus>>(&["devices"]).pop()
        });
        println!(
            "With {taken} MiB taken, the budget is {}.",
            size_text(card.budget)
        );
        assert_eq!((card.memory, card.budget), (24 << 30, budget * MIB));
    }
}

fn the_self_check_finds_a_card_that_computes_nothing() {
    let site = Site::new(
        &(config("7GiB", ", hot_budget = \"6MiB\"")
            + "\nmodels.m = { path = \"m.gguf\", policy = \"bench\" }"),
    );
    Spec::moe().write(site.path("m.gguf"));
    let error = site.start().ctl(&["load", "m"]).refusal();
    println!("{}", error.trim());
    assert!(error.contains("device \"gpu\" computed the experts of layer"));
}

/// A model that fits takes several batches in a step, and one that nearly does is mostly whole.
fn two_cards() -> Result<()> {
    let folder = TempDir::new()?;
    let model = &Model::hollow(&qwen_shape(24).shape(), folder.path())?.with_room_for(2 * PROMPT);
    print_heads("Two cards");
    for (label, percent) in [("Whole", 101), ("Nearly whole", 94)] {
        let card = |index| {
            format!("devices.gpu{index} = {{ id = \"cuda:{index}\", budget = \"7GiB\" }}\n")
        };
        let limit = model.expert_bytes / MIB * percent / 100;
        let policy = format!(
            "policies.bench = {{ dense = [\"gpu0\", \"gpu1\"], hot_budget = \"{limit}MiB\" }}"
        );
        let config = card(0) + &card(1) + &policy;
        let (counted, plan) = subjects::berth(model, &config, 2 * PROMPT);
        print(label, &counted);
        let is_pipelined = plan
            .notes
            .iter()
            .any(|note| note.contains("follow each other"));
        assert!(
            plan.devices.iter().all(|it| !it.expert_layers.is_empty()),
            "{plan:#?}"
        );
        assert_eq!(plan.host.cold == 0, is_pipelined, "{plan:#?}");
        assert_eq!(is_pipelined, label == "Whole", "{plan:#?}");
        assert!(counted.decode.pageable_copies == 0.0);
    }
    Ok(())
}
