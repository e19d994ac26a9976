//! Any division of the experts, through either adapter, gives the plain engine's logits.

use berth_plan::{DevicePlacement, ExpertRun, Placement};
use berth_test_models::{Family, Spec, TensorType};
use berth_tests::{Lent, MIB};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{
    Generated, Script, assert_identical, device, lend, load, placement, start, streamed,
};

/// How many of the four layers and the output each of three devices runs; the host has the rest.
const DENSE_CUTS: [[u32; 3]; 4] = [[0, 0, 0], [5, 0, 0], [2, 3, 0], [0, 1, 2]];

fn random_division(
    model: &Generated,
    lent: &[Lent; 3],
    dense: [u32; 3],
    random: &mut SmallRng,
) -> Placement {
    let mut devices = lent.each_ref().map(device);
    for (device, layers) in devices.iter_mut().zip(dense) {
        device.dense_layers = layers;
        if random.random_bool(0.7) {
            device.hot_cache = random.random_range(0..model.expert_bytes / 2);
        }
        // Enough for one expert's tokens, but not for a whole batch, which then takes several batches.
        if random.random_bool(0.5) {
            device.scratch = MIB;
        }
    }
    for layer in 0..model.spec.layers {
        let device = &mut devices[random.random_range(0..3)];
        let first = random.random_range(0..model.spec.experts);
        match random.random_range(0..5) {
            0 => device.cold.push(ExpertRun {
                layer,
                experts: first..model.spec.experts,
            }),
            1 => device.cold.push(ExpertRun {
                layer,
                experts: 0..first + 1,
            }),
            2 if layer > 0 => device.expert_layers.push(layer),
            _ => {}
        }
    }
    if random.random_bool(0.5) {
        devices[random.random_range(0..3)].stream = model.expert_bytes / 2;
    }
    placement(model.places(), devices.into())
}

fn any_division_is_exact(spec: Spec) {
    let (_turn, lent) = lend();
    let (model, script) = (Generated::new(spec), Script::varied());
    let plain = script.run_plain(&model.path);
    let (mut random, mut hits, mut streamed) =
        (SmallRng::seed_from_u64(model.spec.family as u64), 0, 0);
    for dense in DENSE_CUTS.into_iter().cycle().take(12) {
        let placement = random_division(&model, &lent, dense, &mut random);
        let mut load = load(&model.path, &placement);
        load.spec.settings.mmap = random.random_bool(0.75);
        let (mut loaded, mut subgraphs) = (start(&load), Vec::<Vec<u64>>::new());
        let logits = script.run(&mut loaded, |loaded| {
            let layers = loaded.executor().take_traffic();
            subgraphs.push(layers.iter().map(|layer| layer.subgraphs).collect());
            streamed += layers.iter().map(|layer| layer.streamed).sum::<u64>();
        });
        assert_identical(&logits, &plain, &placement);
        hits += loaded.executor().counts().hits;

        // Each layer is one subgraph. The first step wants no logits, so it may skip the last layer.
        let whole: usize = placement
            .devices
            .iter()
            .map(|device| device.expert_layers.len())
            .sum();
        for step in &subgraphs[1..] {
            assert_eq!(*step, vec![1; model.spec.layers as usize - whole]);
        }
    }
    assert!(
        hits > 0 && streamed > 0,
        "the divisions must reach every path"
    );
}

fn three_of_eight(family: Family) -> Spec {
    Spec {
        experts_used: 3,
        ..Spec::new(family)
    }
}

#[test]
fn plain_experts() {
    any_division_is_exact(three_of_eight(Family::Moe));
}

#[test]
fn merged_gate_and_up() {
    any_division_is_exact(three_of_eight(Family::Merged));
}

#[test]
fn expert_biases() {
    any_division_is_exact(Spec {
        expert_weights: Some(TensorType::MXFP4.into()),
        ..three_of_eight(Family::Biased)
    });
}

#[test]
fn expert_scales() {
    any_division_is_exact(three_of_eight(Family::Scaled));
}

#[test]
fn two_layouts_of_k_quants_in_shards() {
    let down_weights = vec![(0, TensorType::Q6_K), (2, TensorType::Q6_K)];
    any_division_is_exact(Spec {
        weights: TensorType::Q4_K,
        down_weights,
        shards: 3,
        ..three_of_eight(Family::Moe)
    });
}

#[test]
fn the_host_alone() {
    let (model, script) = (Generated::new(Spec::moe()), Script::varied());
    let placement = placement(model.places(), Vec::new());
    let logits = script.run(&mut start(&load(&model.path, &placement)), |_| {});
    assert_identical(&logits, &script.run_plain(&model.path), &placement);
}

#[test]
fn a_decode_step_streams_no_expert_however_many_sequences_it_has() {
    let (_turn, [lent]) = lend();
    let model = Generated::new(Spec::moe());
    let script = Script(vec![(0..12, 2, true), (0..12, 1, true), (0..9, 1, true)]);
    let plain = script.run_plain(&model.path);
    for dense_layers in [0, model.places()] {
        let gpu = DevicePlacement {
            dense_layers,
            hot_cache: model.expert_bytes / 2,
            stream: model.expert_bytes / 2,
            ..device(&lent)
        };
        let placement = placement(model.places(), vec![gpu]);
        let (mut loaded, mut streams) = (start(&load(&model.path, &placement)), Vec::new());
        let logits = script.run(&mut loaded, |loaded| streams.push(streamed(loaded) > 0));
        assert_identical(&logits, &plain, &placement);
        assert_eq!(streams, [true, false, false]);
    }
}
