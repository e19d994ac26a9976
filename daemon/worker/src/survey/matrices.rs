//! Notes what could run each matrix on the host: a kernel of berth's, or ggml's on a repacked copy.

use std::collections::HashSet;

use berth_experts::expert_layer;
use berth_ggml::{Model, ModelOptions, Weight};
use berth_plan::{Matrix, OwnKernels, Survey};
use berth_protocol::HostKernels;
use berth_store::ModelFiles;
use berth_store::gguf::TensorType;

use crate::load::dry_run_options;

/// Tables of these are looked up, and never multiplied by.
const INTEGERS: [TensorType; 4] = [
    TensorType::I8,
    TensorType::I16,
    TensorType::I32,
    TensorType::I64,
];

/// `None` for a weight that is no matrix.
pub fn describe(weight: Weight, tied: bool, kernels: HostKernels) -> Option<Matrix> {
    let (name, kind) = (weight.name(), TensorType::from_id(weight.kind())?);
    let is_matrix = weight.rows() > 1 && name.ends_with(".weight") && !INTEGERS.contains(&kind);
    is_matrix.then(|| Matrix {
        kind: kind.to_string(),
        bytes: weight.bytes(),
        routed: expert_layer(&name).is_some(),
        tied,
        covered: berth_host::instructions(kernels)
            .and(berth_host::format(weight.kind()))
            .is_some(),
        repackable: false,
        name,
    })
}

pub fn own_kernels(kernels: HostKernels) -> OwnKernels {
    match (kernels, berth_host::instructions(kernels)) {
        (HostKernels::Ggml, _) => OwnKernels::Declined,
        (HostKernels::Berth, Some(set)) => OwnKernels::For(set.name().to_owned()),
        (HostKernels::Berth, None) => OwnKernels::Unavailable,
    }
}

/// That depends on the processor, and on a matrix's type, shape and use. So the engine is asked: it
/// lays the model out once more, all on the host. A model that berth's kernels cover is spared that.
pub fn mark_repackable(survey: &mut Survey, files: &ModelFiles) -> berth_ggml::Result<()> {
    let mut matrices = survey.layers.iter().flat_map(|layer| &layer.matrices);
    if survey.kernels == OwnKernels::Declined || matrices.all(|matrix| matrix.covered) {
        return Ok(());
    }
    let options = ModelOptions {
        repack: true,
        ..dry_run_options(files)
    };
    let model = Model::load(files.path(), &options, &mut |_| {})?;
    let repacked: HashSet<String> = (model.weights().into_iter())
        .filter(|weight| !weight.buffer_type().is_plain_host_memory())
        .map(Weight::name)
        .collect();
    for matrix in (survey.layers.iter_mut()).flat_map(|layer| &mut layer.matrices) {
        matrix.repackable = repacked.contains(&matrix.name);
    }
    Ok(())
}
