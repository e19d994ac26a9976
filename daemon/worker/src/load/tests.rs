//! The engine repacks exactly the matrices that a plan says it will.

use berth_ggml::LoadMode;
use berth_plan::{
    ContextSettings, Host, Machine, Margins, OwnKernels, PlanInput, Policy, Survey, plan,
};
use berth_protocol::HostKernels;
use berth_test_models::{Shape, TensorType};

use super::dry_run;
use super::part::ModelPart;
use crate::survey::survey;
use crate::survey::tests::spec;

/// Plans a model with Q4_0 matrices and a tied output as if berth had kernels only for those that
/// `covered` names. What the engine then repacks must be what the plan says, to the byte.
fn repacked_names(covered: impl Fn(&str) -> bool) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tied.gguf");
    let mut shape = Shape::named("qwen3-30b-a3b");
    shape.tensors.retain(|it| it.name != "output.weight");
    for tensor in (shape.tensors.iter_mut()).filter(|it| it.kind != TensorType::F32) {
        // One type that berth never covers makes the survey ask the engine about them all.
        let is_odd = tensor.name == "blk.0.attn_v.weight";
        tensor.kind = if is_odd {
            TensorType::IQ1_S
        } else {
            TensorType::Q4_0
        };
    }
    shape.write(&path);

    let settings = ContextSettings::default();
    let mut survey = Survey {
        kernels: OwnKernels::For("some".into()),
        ..survey(&spec(&path, &settings)).unwrap()
    };
    for matrix in survey.layers.iter_mut().flat_map(|it| &mut it.matrices) {
        matrix.covered = covered(&matrix.name);
    }
    let input = PlanInput {
        model: "m",
        policy_name: None,
        machine: &Machine {
            host: Host {
                budget: 64 << 30,
                pin_cap: 0,
            },
            devices: Vec::new(),
        },
        policy: &Policy::default(),
        settings,
        survey: &survey,
    };
    let planned = plan(&input, &Margins::default()).unwrap();
    let measured = planned.measured(&dry_run(&spec(&path, &settings), &planned.placement).unwrap());
    let [said, found] = [&planned, &measured].map(|it| (it.plan.host.weights, it.plan.host.cold));
    assert_eq!(said, found);

    let placed = ModelPart::load(
        &path,
        &planned.placement,
        LoadMode::DryRun,
        HostKernels::Berth,
        &mut |_| {},
    )
    .unwrap();
    let mut repacked = placed.model.weights();
    repacked.retain(|weight| !weight.buffer_type().is_plain_host_memory());
    assert_eq!(
        repacked.iter().map(|it| it.bytes()).sum::<u64>(),
        planned.plan.host.repacked
    );
    let mut names: Vec<String> = repacked.iter().map(|it| it.name()).collect();
    names.sort();
    names
}

#[test]
fn the_engine_repacks_only_what_has_no_kernel() {
    let names =
        repacked_names(|name| !["blk.1.attn_q.weight", "blk.2.ffn_up_exps.weight"].contains(&name));
    let expected = [
        "1.attn_q",
        "2.ffn_down_exps",
        "2.ffn_gate_exps",
        "2.ffn_up_exps",
    ];
    assert_eq!(names, expected.map(|name| format!("blk.{name}.weight")));
}

#[test]
fn without_any_kernel_the_engine_repacks_every_matrix_that_it_can() {
    let names = repacked_names(|_| false);
    // Seven matrices in each layer, less the odd one, and the output.
    assert_eq!(names.len(), 48 * 7 - 1 + 1);
    assert_eq!(names.last().unwrap(), "token_embd.weight");
}
