//! Whose kernels run the host's weights, and what ggml repacks.

use berth_api::{Fallback, Repack, WeightKind};
use berth_plan::{Margins, OwnKernels, PlaceUsage, Planned, Repacking, Usage};

use crate::fixtures::*;

/// Four layers of a 10 MiB matrix and 64 MiB of experts, on a host with berth's kernels.
fn covered(budgets: &[u64]) -> Case {
    Case::new(alike(4, 10, 64), budgets)
}

/// The same on a processor for which berth has no kernels.
fn on_arm(budgets: &[u64]) -> Case {
    let mut case = covered(budgets);
    case.survey.kernels = OwnKernels::Unavailable;
    case
}

/// Gives one matrix a type that berth has no kernel for.
fn uncover(case: &mut Case, name: &str, kind: &str, repackable: bool) {
    let mut matrices = case
        .survey
        .layers
        .iter_mut()
        .flat_map(|it| &mut it.matrices);
    let matrix = matrices.find(|matrix| matrix.name == name).unwrap();
    (matrix.kind, matrix.covered, matrix.repackable) = (kind.into(), false, repackable);
}

fn verdicts(planned: &Planned) -> Vec<(WeightKind, Option<Fallback>, Option<Repack>)> {
    let uses = planned.plan.kernels.iter();
    uses.map(|it| (it.part, it.fallback, it.repack)).collect()
}

fn repacked_layers(planned: &Planned) -> &[u32] {
    &planned.placement.repacking.as_ref().unwrap().expert_layers
}

#[test]
fn a_covered_model_stays_in_its_mapping() {
    let planned = covered(&[]).plan().unwrap();
    assert_notes(
        &planned,
        "berth's AVX2 kernels run every layer on the host.",
    );
    assert_eq!(
        (&planned.placement.repacking, planned.plan.host.repacked),
        (&None, 0)
    );
    let dense = &planned.plan.kernels[0];
    assert_eq!((&dense.layers[..], dense.output), (&[0, 1, 2, 3][..], true));
    assert_eq!(dense.instructions.as_deref(), Some("AVX2"));
}

#[test]
fn a_model_that_lies_on_a_device_uses_no_kernel_of_the_host() {
    let planned = on_arm(&[1000]).plan().unwrap();
    assert_eq!(
        (verdicts(&planned), planned.placement.repacking),
        (vec![], None)
    );
}

#[test]
fn without_kernels_for_the_processor_everything_is_repacked_and_nothing_pinned() {
    let planned = on_arm(&[]).plan().unwrap();
    let all = Repacking {
        expert_layers: vec![0, 1, 2, 3],
        spared: Vec::new(),
    };
    assert_eq!(planned.placement.repacking, Some(all));
    assert_eq!(planned.plan.host.repacked, (4 * 74 + 10) * MIB);
    assert_eq!(
        planned.plan.host.total,
        covered(&[]).plan().unwrap().plan.host.total
    );
    assert_eq!((planned.placement.pin.max, planned.plan.pin), (0, 0));
    assert_notes(
        &planned,
        "Q4_K experts of layers 0-3, since berth has none for this processor. They are repacked",
    );
}

#[test]
fn one_uncovered_dense_matrix_is_repacked_alone() {
    let mut case = covered(&[]);
    uncover(&mut case, "blk.2.m0.weight", "Q1_0", true);
    let planned = case.plan().unwrap();
    let Repacking {
        expert_layers,
        spared,
    } = planned.placement.repacking.as_ref().unwrap();
    assert_eq!(expert_layers, &[0u32; 0]);
    assert_eq!(
        spared,
        &[
            "blk.0.m0.weight",
            "blk.1.m0.weight",
            "blk.3.m0.weight",
            "output.weight"
        ]
    );
    assert_eq!(planned.plan.host.repacked, 10 * MIB);
    assert_notes(
        &planned,
        "Q1_0 dense matrices of layer 2, since berth has none for Q1_0.",
    );
    assert_notes(
        &planned,
        "berth's AVX2 kernels run the host's other weights.",
    );
}

#[test]
fn experts_leave_the_executor_only_where_ggml_repacks_some_of_them() {
    let mut case = covered(&[]);
    uncover(&mut case, "blk.1.ffn_up_exps.weight", "IQ1_S", false);
    uncover(&mut case, "blk.3.ffn_up_exps.weight", "IQ1_S", false);
    uncover(&mut case, "blk.3.ffn_down_exps.weight", "IQ1_S", false);
    let planned = case.plan().unwrap();
    assert_eq!(repacked_layers(&planned), [1]);
    assert_eq!(
        (planned.plan.host.repacked, planned.placement.pin.max),
        (32 * MIB, 3 * 64 * MIB)
    );
    assert_notes(
        &planned,
        "IQ1_S, Q4_K experts of layer 1, since berth has none for IQ1_S. They are repacked",
    );
    assert_notes(
        &planned,
        "IQ1_S experts of layer 3, since berth has none for IQ1_S. ggml has no repacked layout",
    );
}

#[test]
fn the_setting_repacks_nothing() {
    let mut case = covered(&[]);
    case.survey.kernels = OwnKernels::Declined;
    let planned = case.plan().unwrap();
    assert_eq!(planned.placement.repacking, None);
    assert_notes(&planned, "With `kernels = \"ggml\"`");
}

#[test]
fn experts_that_a_cache_may_hold_keep_their_layout() {
    let mut case = on_arm(&[100]);
    (case.policy.dense, case.policy.hot) = (pool(&["host"]), pool(&["a"]));
    let planned = case.plan().unwrap();
    let processor = Some(Fallback::Processor);
    assert_eq!(
        verdicts(&planned),
        [
            (WeightKind::Dense, processor, Some(Repack::Yes)),
            (WeightKind::Experts, processor, Some(Repack::Shared))
        ]
    );
    assert_eq!(repacked_layers(&planned), [0u32; 0]);
}

#[test]
fn only_the_layers_that_a_cold_device_leaves_whole_are_repacked() {
    let mut case = on_arm(&[100]);
    (case.policy.dense, case.policy.hot) = (pool(&["host"]), pool(&[]));
    (case.policy.cold, case.policy.cold_min_memory) = (pool(&["a", "host"]), 0);
    let planned = case.plan().unwrap();
    let shared = planned
        .plan
        .kernels
        .iter()
        .find(|it| it.repack == Some(Repack::Shared));
    assert_eq!(
        (&shared.unwrap().layers[..], repacked_layers(&planned)),
        (&[1][..], &[2, 3][..])
    );
}

#[test]
fn dense_layers_beside_a_local_gpu_stay_where_it_can_take_them_over() {
    let planned = Case::new(alike(4, 10, 0), &[100]).plan().unwrap();
    assert_eq!(
        verdicts(&planned),
        [(WeightKind::Dense, Some(Fallback::Gpu), None)]
    );
    assert_eq!(planned.placement.repacking, None);
}

#[test]
fn a_model_past_the_hosts_budget_is_not_repacked() {
    let mut case = on_arm(&[]);
    case.machine.host.budget = case.plan().unwrap().plan.host.total;
    assert!(case.plan().unwrap().placement.repacking.is_some());
    case.machine.host.budget -= 1;
    let planned = case.plan().unwrap();
    assert_eq!(
        (&planned.placement.repacking, planned.plan.host.mapped),
        (&None, 1)
    );
    assert_notes(&planned, "not repacked, as the host's budget has no room");
}

#[test]
fn a_repacked_output_no_longer_shares_the_input_table() {
    let mut case = on_arm(&[]);
    (case.survey.tied, case.survey.layers[4].matrices[0].tied) = (10 * MIB, true);
    let repacked = case.plan().unwrap().plan.host;
    case.machine.host.budget = repacked.total - 1;
    let plain = case.plan().unwrap().plan.host;
    assert_eq!(
        (plain.weights + 10 * MIB, plain.repacked, plain.mapped),
        (repacked.weights, 0, 0)
    );
}

#[test]
fn a_dry_run_that_passes_the_budget_ends_repacking_and_never_pages_a_copy_out() {
    let mut case = on_arm(&[]);
    let host = case.plan().unwrap().plan.host;
    case.machine.host.budget = host.total;
    let planned = case.plan().unwrap();
    let usage = Usage {
        devices: Vec::new(),
        host: PlaceUsage {
            weights: host.weights,
            state: host.state,
            compute: host.compute + MIB,
            cold: host.cold,
            hot_cache: 0,
        },
        ..Usage::default()
    };
    assert_eq!(planned.measured(&usage).plan.host.mapped, 0);
    let mut margins = Margins::default();
    assert_eq!(margins.check("m", &planned, &usage), Ok(None));
    assert_eq!(case.plan_with(&margins).unwrap().placement.repacking, None);
}
