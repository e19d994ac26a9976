//! Sizes a model by a dry run of the engine on dummy devices.
//!
//! No weight is read, no tokenizer is built, no real device is touched, and no architecture is
//! known here: the engine lays out its tensors, and the survey notes where they went.

mod devices;
mod matrices;
mod samples;
#[cfg(test)]
pub(crate) mod tests;
mod weights;

use std::sync::Arc;

use berth_experts::expert_pattern;
use berth_ggml::{DummyDevice, Model, ModelOptions};
use berth_plan::Survey;
use berth_protocol::{ModelParts, ModelSpec};
use berth_store::ModelFiles;

use self::devices::DummyDevices;
use crate::Error;
use crate::load::{dry_run_options, header_max, memory_kind};

pub fn survey(spec: &ModelSpec) -> Result<Survey, Error> {
    let (ModelParts { main }, settings, kernels) = (&spec.parts, &spec.settings, spec.kernels);
    let files = ModelFiles::open(main)?;
    let dummies = DummyDevices {
        layers: DummyDevice::new("layers"),
        output: DummyDevice::new("output"),
        experts: DummyDevice::new("experts"),
    };
    // Without a count the engine refuses the file, and says why.
    let blocks = header_max(&files, "block_count").min(u16::MAX.into());
    let mut model = lay_out(&files, &dummies, blocks)?;
    let layers = model.placed_layers();
    if layers != blocks {
        // Some models run their blocks more than once.
        model = lay_out(&files, &dummies, layers)?;
    }

    let mut survey = Survey {
        kernels: matrices::own_kernels(kernels),
        trained_context: model.trained_context(),
        logits: model.output_bytes(),
        memory: memory_kind(&model),
        experts_used: header_max(&files, "expert_used_count"),
        samples: samples::take(&model, &dummies, layers as usize, settings)?,
        ..weights::sort(&model, &dummies, layers as usize, kernels)
    };
    matrices::mark_repackable(&mut survey, &files)?;
    Ok(survey)
}

fn lay_out(
    files: &ModelFiles,
    dummies: &DummyDevices,
    layers: u32,
) -> berth_ggml::Result<Arc<Model>> {
    let largest = weights::largest_experts(files).map(|layer| {
        (
            expert_pattern(&[layer]),
            dummies.experts.device().buffer_type(),
        )
    });
    let options = ModelOptions {
        devices: vec![
            (dummies.layers.device(), layers),
            (dummies.output.device(), 1),
            (dummies.experts.device(), 0),
        ],
        overrides: largest.into_iter().collect(),
        ..dry_run_options(files)
    };
    Model::load(files.path(), &options, &mut |_| {})
}
