//! Sizes a model by a dry run of the engine on stand-in devices.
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
use berth_ggml::{Model, ModelOptions, StandIn};
use berth_plan::Survey;
use berth_protocol::{ModelParts, ModelSpec};
use berth_store::ModelFiles;

use self::devices::StandIns;
use crate::Error;
use crate::load::{dry_run_options, most};

pub fn survey(spec: &ModelSpec) -> Result<Survey, Error> {
    let (ModelParts { main }, wishes, kernels) = (&spec.parts, &spec.wishes, spec.kernels);
    let files = ModelFiles::open(main)?;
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

fn lay_out(
    files: &ModelFiles,
    stand_ins: &StandIns,
    layers: u32,
) -> berth_ggml::Result<Arc<Model>> {
    let largest = weights::largest_experts(files).map(|layer| {
        (
            expert_pattern(&[layer]),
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
