//! Adds up what a placed model takes in each place.

use berth_experts::{ExpertBytes, expert_layer};
use berth_ggml::{BufferType, Context, LoadMode, MemoryUse};
use berth_plan::{PlaceUsage, Usage};

use super::part::ModelPart;

/// The host buffer that each step's logits are copied to.
fn logits_bytes(part: &ModelPart) -> u64 {
    let (model, shape) = (&part.model, part.placement.shape);
    model.output_bytes() * shape.outputs(model.takes_whole_inputs())
}

pub(super) fn measure(part: &ModelPart, context: &Context, expert_bytes: &ExpertBytes) -> Usage {
    let placement = &part.placement;
    let devices = placement
        .devices
        .iter()
        .enumerate()
        .map(|(index, placed)| PlaceUsage {
            compute: placed.scratch + placed.stream,
            hot_cache: expert_bytes.hot[index],
            cold: expert_bytes.cold[index],
            ..PlaceUsage::default()
        });
    let (dense, repacked_experts) = host_weights(part);
    // A copy cannot give back the pages of experts that a device holds.
    let executors_experts = match part.mode {
        LoadMode::Copy => expert_bytes.total,
        LoadMode::Map | LoadMode::DryRun => expert_bytes.host,
    };
    let mut usage = Usage {
        devices: devices.collect(),
        host: PlaceUsage {
            weights: dense,
            state: placement.checkpoints,
            compute: placement.host_scratch + logits_bytes(part),
            cold: executors_experts + repacked_experts,
            ..PlaceUsage::default()
        },
        pinned_buffers: engine_pins(part, context),
        refusals: Vec::new(),
    };
    for used in memory_use(part, context) {
        let place = match device_of(part, used.buffer_type) {
            Some(index) => {
                usage.devices[index].weights += used.weights;
                &mut usage.devices[index]
            }
            None => &mut usage.host,
        };
        place.state += used.state;
        place.compute += used.compute;
    }
    usage
}

/// The accelerator shares the CPU's compute buffer, unless that one is a GPU's page-locked kind.
/// A dry run reports a shared buffer once for each of them.
fn memory_use(part: &ModelPart, context: &Context) -> Vec<MemoryUse> {
    let mut uses = context.memory_use();
    let on_host =
        |used: &&mut MemoryUse| used.compute > 0 && device_of(part, used.buffer_type).is_none();
    let mut buffers: Vec<_> = uses.iter_mut().filter(on_host).collect();
    if let [shared] = &mut buffers[..]
        && part.accelerated
        && part.mode == LoadMode::DryRun
    {
        shared.compute /= 2;
    }
    uses
}

fn device_of(part: &ModelPart, buffer_type: BufferType) -> Option<usize> {
    part.devices
        .iter()
        .position(|device| device.buffer_type() == buffer_type)
}

/// The bytes of dense weights, and of experts outside the executor. Counted by tensor, since a
/// mapped buffer also spans whatever lies between its tensors.
fn host_weights(part: &ModelPart) -> (u64, u64) {
    let on_host = part.model.weights().into_iter().filter(|weight| {
        weight.buffer_type() != part.adapters.weights_type()
            && device_of(part, weight.buffer_type()).is_none()
    });
    on_host.fold((0, 0), |(dense, experts), weight| {
        match expert_layer(&weight.name()) {
            None => (dense + weight.bytes(), experts),
            Some(_) => (dense, experts + weight.bytes()),
        }
    })
}

/// The host's compute and logits buffers and the mailboxes, which a GPU's back end page-locks by itself.
pub(super) fn engine_pins(part: &ModelPart, context: &Context) -> u64 {
    let pinned_types: Vec<BufferType> = part
        .devices
        .iter()
        .filter_map(|device| device.pinned_buffer_type())
        .collect();
    let pinned = context
        .memory_use()
        .into_iter()
        .filter(|used| pinned_types.contains(&used.buffer_type));
    let buffers: u64 = pinned
        .map(|used| used.weights + used.state + used.compute)
        .sum();
    let output = part
        .placement
        .devices
        .iter()
        .rposition(|placed| placed.dense_layers > 0);
    let pins_logits =
        output.is_some_and(|index| part.devices[index].pinned_buffer_type().is_some());
    let devices = part.placed_devices().into_iter();
    let pinning = devices.filter(|(_, device)| device.pinned_buffer_type().is_some());
    let mailboxes: u64 = pinning.map(|(placed, _)| placed.mailbox).sum();
    buffers + mailboxes + if pins_logits { logits_bytes(part) } else { 0 }
}
