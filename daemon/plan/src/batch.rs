//! Weighs a larger batch against the room that it takes.
//!
//! A GPU multiplies by an expert faster the more tokens it has, and each expert that it streams is
//! uploaded once a batch. The host gains nothing, and other requests wait longer for their step.

use crate::partial::PartialPlan;
use crate::{DeviceKind, DevicePlacement, LARGE_BATCH, PIPELINED_BATCHES, Planned};

/// The batches to try, each with the percentage of the hot experts that it may cost. The first
/// doublings gain the most.
pub const LARGER: [(u32, u64); 3] = [(4096, 3), (2048, 15), (1024, 15)];

/// Whether a plan at the usual batch would gain from this one.
pub fn gains(plan: &PartialPlan, batch: u32) -> bool {
    let mut gpus = plan
        .used()
        .filter(|(device, _)| device.kind != DeviceKind::Remote);
    match plan.experts_on_host() {
        // With nothing to upload, the largest only holds other requests up.
        0 => batch <= LARGE_BATCH && gpus.any(|(_, held)| held.whole > 0),
        _ => gpus.any(|(_, held)| held.stream > 0),
    }
}

/// Whether `larger` gives up no more of what `usual` has than `percent` of its hot experts.
pub fn is_worth(usual: &Planned, larger: &Planned, percent: u64) -> bool {
    let figures = |planned: &Planned| {
        let (placement, devices) = (&planned.placement, &planned.placement.devices);
        let count = |has: fn(&DevicePlacement) -> bool| devices.iter().filter(|it| has(it)).count();
        [
            placement.host_layers as usize,
            devices.len(),
            count(|it| !it.tensors.is_empty()),
            usize::from(planned.plan.host.cold > 0 || count(|it| it.hot_cache > 0) > 0),
            count(|it| it.stream == 0),
            usize::from(planned.plan.pin < placement.pin.min),
            usize::from(planned.reads_disk()),
        ]
    };
    let is_no_worse = figures(larger)
        .into_iter()
        .zip(figures(usual))
        .all(|(new, old)| new <= old);
    is_no_worse && larger.hot() * 100 >= usual.hot() * (100 - percent)
}

/// Lets batches follow each other through the cards, if the engine can and the copies of their
/// inputs fit. It cannot once any weight lies apart from its layer.
pub fn pipeline(plan: &mut PartialPlan) -> bool {
    let (input, sizes) = (&plan.problem.input, &plan.problem.sizes);
    let used = Vec::from_iter((0..plan.devices.len()).filter(|&it| plan.devices[it].total() > 0));
    let copies = u64::from(PIPELINED_BATCHES - 1) * sizes.compute.inputs;
    let takes_part = |&index: &usize| {
        let (device, held) = (&input.machine.devices[index], &plan.devices[index]);
        let own = |layer: &u32| held.layers.contains(&(*layer as usize));
        (device.kind == DeviceKind::Discrete && !held.layers.is_empty() && held.tensors.is_empty())
            && (held.whole == sizes.experts.of(&held.layers) && held.expert_layers.iter().all(own))
            && plan.room(index) >= copies
    };
    let is_possible = (used.len() > 1 && used.iter().all(takes_part))
        && (plan.host.layers.is_empty() && !sizes.survey.whole_inputs())
        && (plan.ram_room() >= Some(copies) && plan.pin_demand().min + copies <= plan.may_pin());
    if is_possible {
        plan.host.buffer += copies;
        used.into_iter()
            .for_each(|index| plan.devices[index].buffer += copies);
    }
    is_possible
}
