//! Sizes a model by a dry run of the engine on stand-in devices.
//!
//! No weight is read, no tokenizer is built, no real device is touched, and no architecture is
//! known here: the engine lays out its tensors, and the survey notes where they went.

mod matrices;
mod samples;
#[cfg(test)]
mod tests;
mod weights;

use std::path::Path;

use berth_experts::{HostKernels, expert_pattern};
use berth_ggml::{Model, ModelOptions, StandIn};
use berth_plan::{Survey, Wishes};
use berth_store::gguf::Value;
use berth_store::{FileError, ModelFiles};

use crate::load::dry_run_options;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Engine(#[from] berth_ggml::Error),
}

/// A stand-in for each kind of work, so that each kind's compute buffer is measured apart.
struct StandIns {
    layers: StandIn,
    output: StandIn,
    /// Holds the experts of one layer, the largest.
    experts: StandIn,
}

/// `path` is any shard.
pub fn survey(path: &Path, wishes: &Wishes, kernels: HostKernels) -> Result<Survey, Error> {
    let files = ModelFiles::open(path)?;
    let stand_ins = StandIns {
        layers: StandIn::new("layers"),
        output: StandIn::new("output"),
        experts: StandIn::new("experts"),
    };
    // Without a count the engine refuses the file, and says why.
    let blocks = most(&files, "block_count").min(u16::MAX.into());
    let mut model = lay_out(&files, &stand_ins, blocks)?;
    let layers = model.placed_layers();
    if layers != blocks {
        // Some models run their blocks more than once.
        model = lay_out(&files, &stand_ins, layers)?;
    }

    let mut survey = Survey {
        kernels: matrices::own_kernels(kernels),
        trained_context: model.trained_context(),
        logits: model.output_bytes(),
        whole_inputs: model.takes_whole_inputs(),
        experts_used: most(&files, "expert_used_count"),
        samples: samples::take(&model, &stand_ins, layers as usize, wishes)?,
        ..weights::sort(&model, &stand_ins, layers as usize, kernels)
    };
    matrices::mark_repackable(&mut survey, &files)?;
    Ok(survey)
}

fn lay_out(files: &ModelFiles, stand_ins: &StandIns, layers: u32) -> berth_ggml::Result<Model> {
    let largest = weights::largest_experts(files).map(|layer| {
        (
            expert_pattern(&[layer as u32]),
            stand_ins.experts.device().buffer_type(),
        )
    });
    let options = ModelOptions {
        devices: vec![
            (stand_ins.layers.device(), layers),
            (stand_ins.output.device(), 1),
            (stand_ins.experts.device(), 0),
        ],
        overrides: largest.into_iter().collect(),
        ..dry_run_options(files)
    };
    Model::load(files.path(), &options, &mut |_| {})
}

/// A number in the header, or the largest where each layer has its own.
pub(crate) fn most(files: &ModelFiles, key: &str) -> u32 {
    let number = match files.metadata().of_architecture(key) {
        Some(Value::Array(by_layer)) => by_layer.iter().filter_map(Value::as_u64).max(),
        value => value.and_then(Value::as_u64),
    };
    number.unwrap_or(0) as u32
}
