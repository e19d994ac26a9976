//! Loads that read no weight.

use berth_experts::PlacedDevice;
use berth_ggml::{LoadMode, Model};
use berth_plan::{DeviceAddress, DevicePlacement, Placement, Usage};
use berth_protocol::{HostKernels, ModelParts, ModelSpec};
use berth_store::ModelFiles;

use super::part::ModelPart;
use super::usage;
use crate::Error;

/// What the placement would take, on the real devices.
pub fn dry_run(spec: &ModelSpec, placement: &Placement) -> Result<Usage, Error> {
    let (ModelParts { main }, mode) = (&spec.parts, LoadMode::DryRun);
    let lay_out =
        |placement| ModelPart::load(main, placement, mode, HostKernels::Ggml, &mut |_| {});
    let main = lay_out(placement)?;
    let expert_bytes = berth_experts::dry_run(main.adapters, &main.placed_devices())?;
    let mut usage = usage::measure(&main, &main.context(1)?, &expert_bytes);
    usage.refusals = refusals(&main, DevicePlacement::serves_executor);

    // Only the executor sees a layer's operations. The engine would fetch the weights for one that
    // their device lacks in every step.
    let has_whole = |placed: &DevicePlacement| {
        !placed.expert_layers.is_empty() && matches!(placed.address, DeviceAddress::Local { .. })
    };
    if placement.devices.iter().any(has_whole) {
        let mut apart = placement.clone();
        apart.shape.pipelined = false;
        apart
            .devices
            .iter_mut()
            .for_each(|it| it.expert_layers.clear());
        let apart = lay_out(&apart)?;
        apart.context(1)?;
        let whole = placement.devices.iter().filter(|it| has_whole(it));
        let is_whole = |placed: &DevicePlacement| whole.clone().any(|it| it.name == placed.name);
        usage.refusals.extend(refusals(&apart, is_whole));
    }
    Ok(usage)
}

/// Call once the part has had a context.
fn refusals(
    part: &ModelPart,
    has_experts: impl Fn(&DevicePlacement) -> bool,
) -> Vec<(String, String)> {
    let devices = part
        .placed_devices()
        .into_iter()
        .filter(|(placed, _)| has_experts(placed));
    let refusal = |(placed, device): PlacedDevice| {
        Some((placed.name.clone(), part.adapters.refusal(device)?))
    };
    devices.filter_map(refusal).collect()
}

pub fn check_tokenizer(spec: &ModelSpec) -> Result<(), Error> {
    let files = ModelFiles::open(&spec.parts.main)?;
    Model::load_tokenizer(files.path())?;
    Ok(())
}
