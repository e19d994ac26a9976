//! berth's own host kernels inside the engine, on every weight type. Their arithmetic is tested in
//! their own crate.

use berth_plan::DevicePlacement;
use berth_protocol::HostKernels;
use berth_test_models::{Family, Mix, Spec, TensorType, WEIGHT_TYPES};
use berth_tests::Lent;

use crate::rig::{Generated, Script, assert_identical, device, lend, placement};

/// Eleven blocks of 32, so down experts fall back from any type with blocks of 256.
const UNEVEN_WIDTH: u32 = 352;

fn is_covered(kind: TensorType) -> bool {
    berth_host::instructions(HostKernels::Berth).is_some()
        && berth_host::format(kind as u32).is_some()
}

fn small(family: Family) -> Spec {
    let spec = Spec {
        experts_used: 4,
        layers: 2,
        ffn: 256,
        ..Spec::new(family)
    };
    spec.without_choice()
}

fn assert_agrees_within_rounding(spec: Spec, lent: &Lent) {
    let tensors = spec.shape().tensors.into_iter();
    let experts = tensors.filter(|tensor| tensor.name.ends_with("_exps.weight"));
    let types: Vec<_> = experts.map(|tensor| tensor.kind).take(3).collect();
    let case = format!("{:?} in {}, experts {types:?}", spec.family, spec.weights);
    let is_fused = types.iter().copied().all(is_covered);
    let (model, script) = (Generated::new(spec), Script::varied());
    let plain = script.run_plain(&model.path);
    for placement in model.placements(lent) {
        let logits = model.run(&script, HostKernels::Berth, &placement);
        model.assert_within_rounding(&logits, &plain, &case);
        // Else ggml's kernels have run instead.
        assert!(logits != plain || !is_fused, "{case}");
    }
}

#[test]
fn every_type_agrees_with_the_plain_engine_within_rounding() {
    let (_turn, [lent]) = lend();
    let families = [Family::Moe, Family::Biased, Family::Scaled]
        .into_iter()
        .cycle();
    // Its shared expert adds rounding of its own, which leaves it little room under the limit.
    let merged = (Family::Merged, TensorType::Q6_K);
    for (family, weights) in families.zip(WEIGHT_TYPES).chain([merged]) {
        assert_agrees_within_rounding(
            Spec {
                weights,
                ..small(family)
            },
            &lent,
        );
    }
}

#[test]
fn gate_up_and_down_may_each_have_any_type_and_an_uneven_width() {
    let (_turn, [lent]) = lend();
    // Each type that has a kernel takes each role, beside others that have one.
    let covered: Vec<_> = WEIGHT_TYPES
        .into_iter()
        .filter(|&kind| is_covered(kind))
        .collect();
    let rotation =
        |first| [0, 1, 2].map(|role| covered[(first + role * covered.len() / 3) % covered.len()]);
    let rotations = (0..covered.len())
        .map(|first| (Mix::from(rotation(first)), [256, UNEVEN_WIDTH][first % 2]));
    // Each fallback, and a layer that has a kernel for only some of its matrices.
    let uneven = [
        "IQ3_S/IQ4_XS",
        "IQ2_XS/Q3_K",
        "Q4_K",
        "Q4_K/Q5_K",
        "Q5_K/Q6_K",
        "Q4_K/IQ1_S/Q8_0",
    ];
    let uneven = uneven.map(|mix| (mix.parse().unwrap(), UNEVEN_WIDTH));
    for (mix, ffn) in rotations.chain(uneven) {
        let spec = Spec {
            expert_weights: Some(mix),
            ffn,
            ..small(Family::Moe)
        };
        assert_agrees_within_rounding(spec, &lent);
    }
}

#[test]
fn a_type_without_a_kernel_runs_on_ggmls() {
    let model = Generated::new(Spec {
        weights: TensorType::IQ1_S,
        ..Spec::moe()
    });
    // Only the experts are on the host, whose attention would be berth's own.
    let ((_turn, [lent]), script) = (lend(), Script::varied());
    let placement = placement(
        model.places(),
        vec![DevicePlacement {
            dense_layers: model.places(),
            ..device(&lent)
        }],
    );
    let logits = model.run(&script, HostKernels::Berth, &placement);
    assert_identical(&logits, &script.run_plain(&model.path), &placement);
}
