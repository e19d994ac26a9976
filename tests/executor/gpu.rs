//! The proxy, the cache and the stream on a real GPU back end. `make test-vulkan` and
//! `make test-cuda` run this.

use std::collections::BTreeSet;

use berth_api::CacheCounts;
use berth_experts::{PinControl, Traffic};
use berth_ggml::{Device, DeviceKind};
use berth_plan::{DeviceAddress, DevicePlacement};
use berth_protocol::HostKernels;
use berth_test_models::{Family, Spec, TensorType};
use berth_tests::MIB;
use berth_worker::load::{LoadedModel, dry_run};

use crate::rig::{Generated, Script, device_at, errors, load, placement, start};

/// Few sizes of batch, since a software device takes seconds to compile the shaders for each.
fn script() -> Script {
    let mut steps = vec![(0..1, 24, true), (1..7, 4, true)];
    steps.extend([1, 2, 2, 2, 2, 2, 2, 2, 1, 1].map(|sequences| (0..sequences, 1, true)));
    Script(steps)
}

fn first_gpu() -> Device {
    let is_gpu = |it: &Device| matches!(it.kind(), DeviceKind::Gpu | DeviceKind::Integrated);
    Device::local().into_iter().find(is_gpu).expect("a GPU")
}

fn gpu(dense_layers: u32) -> DevicePlacement {
    let address = DeviceAddress::Local {
        name: first_gpu().name(),
        pci: None,
    };
    DevicePlacement {
        dense_layers,
        mailbox: MIB,
        ..device_at(address)
    }
}

struct Run {
    logits: Vec<u32>,
    /// For each step, each layer's chosen experts.
    routing: Vec<Vec<(usize, Vec<usize>)>>,
    counts: CacheCounts,
    traffic: Vec<Traffic>,
}

impl Run {
    fn sum(&self, count: fn(&Traffic) -> u64) -> u64 {
        self.traffic.iter().map(count).sum()
    }
}

fn run(model: &Generated, devices: Vec<DevicePlacement>) -> Run {
    let placement = placement(model.places(), devices);
    let (mut loaded, mut routing) = (start(&load(&model.path, &placement)), Vec::new());
    loaded.executor().take_trace();
    let logits = script().run(&mut loaded, |it| routing.push(it.executor().take_trace()));
    Run {
        logits,
        routing,
        counts: loaded.executor().counts(),
        traffic: loaded.executor().take_traffic(),
    }
}

/// For each row of logits, whether the same experts lie behind it in both runs. Where two experts
/// nearly tie, rounding decides, and the logits then differ by far more than rounding.
fn routed_alike(model: &Generated, runs: [&Run; 2]) -> Vec<bool> {
    let (mut alike, mut parted_for_good) = (Vec::new(), BTreeSet::new());
    let used = model.spec.experts_used as usize;
    for (step, (sequences, ..)) in script().0.into_iter().enumerate() {
        let mut parted = parted_for_good.clone();
        for ((layer, ours), (_, theirs)) in runs[0].routing[step].iter().zip(&runs[1].routing[step])
        {
            let tokens_each = ours.len() / used / sequences.len();
            for (token, (ours, theirs)) in ours.chunks(used).zip(theirs.chunks(used)).enumerate() {
                if !ours.iter().all(|expert| theirs.contains(expert)) {
                    let sequence = sequences.start + (token / tokens_each) as u32;
                    parted.insert(sequence);
                    // The last layer's result does not reach the KV cache.
                    if layer + 1 < model.spec.layers as usize {
                        parted_for_good.insert(sequence);
                    }
                }
            }
        }
        alike.extend(sequences.map(|sequence| !parted.contains(&sequence)));
    }
    alike
}

#[track_caller]
fn assert_close(model: &Generated, case: &str, got: &Run, reference: &Run) {
    let (alike, row) = (
        routed_alike(model, [got, reference]),
        model.spec.vocabulary as usize,
    );
    let [got, reference] = [got, reference].map(|run| {
        let rows = run
            .logits
            .chunks(row)
            .zip(&alike)
            .filter(|(_, alike)| **alike);
        rows.flat_map(|(row, _)| row).copied().collect::<Vec<_>>()
    });
    let errors = errors(&got, &reference, row);
    assert!(errors.len() >= alike.len() / 2, "{case}: {alike:?}");
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!(
        "{:?}, {case}: median error {median:.1e}, worst {worst:.1e}, in {} of {} rows",
        model.spec.family,
        errors.len(),
        alike.len()
    );
    assert!(worst < 0.01);
}

#[test]
#[ignore = "needs a GPU and its plug-in"]
fn the_gpu_agrees_with_the_cpu_within_rounding() {
    for family in Family::EXPERT_LAYOUTS.into_iter().chain([Family::Qwen35]) {
        let layers = if family == Family::Qwen35 { 4 } else { 2 };
        let model = Generated::new(Spec {
            layers,
            ..Spec::smallest(family)
        });
        let on_cpu = run(&model, Vec::new());
        for (case, dense_layers, stream) in [
            ("proxy", model.places(), 0),
            ("proxy and stream", model.places(), model.expert_bytes / 2),
            ("accelerator", 0, 0),
            ("accelerator and stream", 0, model.expert_bytes / 2),
        ] {
            let hot_cache = model.expert_bytes / 2;
            let got = run(
                &model,
                vec![DevicePlacement {
                    stream,
                    hot_cache,
                    ..gpu(dense_layers)
                }],
            );
            assert_close(&model, case, &got, &on_cpu);
            let counts = got.counts;
            assert!(
                counts.hits > 0 && counts.hits < counts.uses && counts.uploads > 0,
                "{counts:?}"
            );
            assert_eq!(got.sum(|it| it.streamed) > 0, stream > 0);
            let is_proxy = dense_layers > 0;
            let has_shared_expert = matches!(family, Family::Merged | Family::Qwen35);
            assert_eq!(
                got.sum(|it| it.overlapped) > 0,
                is_proxy && has_shared_expert
            );
        }
    }
}

/// The CPU quantises activations too, so it is no measure for quantised experts.
#[test]
#[ignore = "needs a GPU and its plug-in"]
fn quantised_experts_in_slots_agree_with_the_plain_engine() {
    let expert_weights = Some(TensorType::MXFP4.into());
    let model = Generated::new(Spec {
        expert_weights,
        ..Spec::smallest(Family::Biased)
    });
    let expert_layers = (0..model.spec.layers).collect();
    let plain = run(
        &model,
        vec![DevicePlacement {
            expert_layers,
            ..gpu(model.places())
        }],
    );
    assert_eq!(plain.counts.uses, 0);
    let hot_cache = 2 * model.expert_bytes;
    let got = run(
        &model,
        vec![DevicePlacement {
            hot_cache,
            stream: model.expert_bytes / 2,
            ..gpu(model.places())
        }],
    );
    assert_close(&model, "MXFP4 in slots", &got, &plain);
    assert!(got.counts.hits > 0 && got.counts.hits == got.counts.uses);
}

/// Its down product asks for a precision that no GPU back end has.
#[test]
#[ignore = "needs a GPU and its plug-in"]
fn mistral_4_keeps_its_experts_on_the_host() {
    let model = Generated::new(Spec::smallest(Family::Mistral4));
    let whole = DevicePlacement {
        expert_layers: (0..model.spec.layers).collect(),
        ..gpu(model.places())
    };
    let cached = DevicePlacement {
        hot_cache: model.expert_bytes / 2,
        ..gpu(model.places())
    };
    let loads = [whole, cached].map(|it| load(&model.path, &placement(model.places(), vec![it])));
    for load in &loads {
        let refusals = dry_run(&load.spec, &load.placement).unwrap().refusals;
        assert!(
            refusals.len() == 1 && refusals[0].1.contains("ffn_down_exps"),
            "{refusals:?}"
        );
    }
    let (_, pin_inbox) = PinControl::new(loads[1].live, drop);
    let error = LoadedModel::load(&loads[1], pin_inbox, &mut |_| {})
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("cannot run the product"),
        "{error}"
    );

    let got = run(&model, vec![gpu(model.places())]);
    assert_close(
        &model,
        "experts on the host",
        &got,
        &run(&model, Vec::new()),
    );
}

/// Too slow for a software device. Where each token takes every expert, rounding changes no choice.
#[test]
#[ignore = "needs a GPU and its plug-in"]
fn on_a_card_every_family_agrees_with_the_plain_engine() {
    let families = Family::WITH_EXPERTS.into_iter();
    for family in families.filter(|&family| family != Family::Mistral4) {
        let model = Generated::new(Spec::small(family).without_choice());
        let logits = |device| {
            let placement = placement(model.places(), vec![device]);
            model.run(&Script::past_the_window(), HostKernels::Berth, &placement)
        };
        let plain = logits(DevicePlacement {
            expert_layers: (0..model.places()).collect(),
            ..gpu(model.places())
        });
        let (hot_cache, stream) = (model.expert_bytes * 3 / 4, model.expert_bytes);
        // Without a mailbox, as when the driver refuses one, copies take pageable memory.
        for mailbox in [2 * MIB, 0] {
            let got = logits(DevicePlacement {
                hot_cache,
                stream,
                mailbox,
                ..gpu(model.places())
            });
            model.assert_within_rounding(
                &got,
                &plain,
                &format!("{family:?}, mailbox of {mailbox}"),
            );
        }
    }
}
