//! Loads that read no weight.

use berth_ggml::{LoadMode, Model};
use berth_plan::{Placement, Usage};
use berth_protocol::{HostKernels, ModelParts, ModelSpec};
use berth_store::ModelFiles;

use super::part::ModelPart;
use super::usage;
use crate::Error;

/// What the placement would take, on the real devices.
pub fn dry_run(spec: &ModelSpec, placement: &Placement) -> Result<Usage, Error> {
    let (ModelParts { main }, mode) = (&spec.parts, LoadMode::DryRun);
    let main = ModelPart::load(main, placement, mode, HostKernels::Ggml, &mut |_| {})?;
    let expert_bytes = berth_experts::dry_run(main.adapters, &main.model, &main.placed_devices())?;
    Ok(usage::measure(&main, &main.context(1)?, &expert_bytes))
}

pub fn check_tokenizer(spec: &ModelSpec) -> Result<(), Error> {
    let files = ModelFiles::open(&spec.parts.main)?;
    Model::load_tokenizer(files.path())?;
    Ok(())
}
