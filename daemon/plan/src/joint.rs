//! Cuts the dense layers and their whole experts in one search, where the two pools share devices.
//!
//! It misses no fit, but evens nothing out and takes quadratic time. So it is the last thing to
//! try before a refusal, when the host has no room for the executor.

use crate::cut::{Run, first_where};
use crate::layout::{Layout, Load, Task};

/// The layers and the experts that one device gets.
type Step = (Run, Run);

pub fn search<'a>(task: &'a Task<'a>) -> Option<Layout<'a>> {
    let spill = if task.pools.spill {
        task.sizes.all().end
    } else {
        0
    };
    (0..=spill).find_map(|count| after_host(Layout::new(task, count, false)))
}

fn after_host(mut layout: Layout) -> Option<Layout> {
    layout.pool_room()?;
    let (pools, sizes) = (layout.task.pools, &layout.task.sizes);
    let (dense, hot) = (pools.dense.all(), pools.hot.all());
    let mut devices = pools.devices();
    devices.retain(|device| dense.contains(device) || hot.contains(device));
    let rooms = layout.rooms(&devices);
    let (first, end) = (layout.host.layers.end, sizes.all().end);
    if sizes.dense(&(first..end)) + sizes.all_experts() > rooms.iter().sum() {
        return None;
    }

    // For each number of layers placed so far, the steps that placed the most experts as well.
    let mut best: Vec<Option<Vec<Step>>> = vec![None; end + 1];
    best[first] = Some(Vec::new());
    for (device, room) in devices.iter().zip(rooms) {
        let mut next = vec![None; end + 1];
        for (from, steps) in best.iter().enumerate() {
            let Some(steps) = steps else { continue };
            let last = if dense.contains(device) { end } else { from };
            let start = experts_placed(steps);
            let most = if hot.contains(device) { end } else { start };
            let runs = (from..=last).map(|to| from..to);
            for layers in runs.take_while(|layers| sizes.dense(layers) <= room) {
                let too_many =
                    |last| sizes.with_experts(&layers, &(start..last as usize + 1)) > room;
                let stop = first_where(start as u64..most as u64, too_many) as usize;
                let slot: &mut Option<Vec<Step>> = &mut next[layers.end];
                if slot
                    .as_deref()
                    .is_none_or(|other| experts_placed(other) < stop)
                {
                    *slot = Some([steps.as_slice(), &[(layers, start..stop)]].concat());
                }
            }
        }
        best = next;
    }

    let steps = best[end]
        .take()
        .filter(|steps| experts_placed(steps) == end)?;
    for (device, (layers, experts)) in devices.into_iter().zip(steps) {
        layout.loads[device] = Load::running(layers, sizes);
        layout.loads[device].hold_experts(experts, sizes);
    }
    Some(layout)
}

fn experts_placed(steps: &[Step]) -> usize {
    steps.last().map_or(0, |(_, experts)| experts.end)
}
