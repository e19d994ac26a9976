//! Cuts the dense layers and their whole experts in one search, where the two pools share devices.
//!
//! It misses no fit, but evens nothing out and takes quadratic time. So it is the last thing to
//! try before a refusal, when the host has no room for the executor.

use crate::cut::{Run, first_where};
use crate::partial::{Contents, PartialPlan, Problem};

/// The layers and the experts that one device gets.
type DeviceRuns = (Run, Run);

pub fn search<'a>(problem: &'a Problem<'a>) -> Option<PartialPlan<'a>> {
    let layers = problem.sizes.all().end;
    let spill = if problem.pools.spill { layers } else { 0 };
    (0..=spill).find_map(|count| after_host(PartialPlan::new(problem, count, false)))
}

fn after_host(mut plan: PartialPlan) -> Option<PartialPlan> {
    plan.ram_room()?;
    let (pools, sizes) = (plan.problem.pools, &plan.problem.sizes);
    let (dense, hot) = (pools.dense.all(), pools.hot.all());
    let mut devices = pools.devices();
    devices.retain(|device| dense.contains(device) || hot.contains(device));
    let rooms = plan.rooms(&devices);
    let (first, end) = (plan.host.layers.end, sizes.all().end);
    if sizes.dense(&(first..end)) + sizes.all_experts() > rooms.iter().sum() {
        return None;
    }

    // For each number of layers placed so far, the runs that placed the most experts as well.
    let mut best: Vec<Option<Vec<DeviceRuns>>> = vec![None; end + 1];
    best[first] = Some(Vec::new());
    for (device, room) in devices.iter().zip(rooms) {
        let mut next = vec![None; end + 1];
        for (from, path) in best.iter().enumerate() {
            let Some(path) = path else { continue };
            let last = if dense.contains(device) { end } else { from };
            let start = experts_placed(path);
            let most = if hot.contains(device) { end } else { start };
            let runs = (from..=last).map(|to| from..to);
            for layers in runs.take_while(|layers| sizes.dense(layers) <= room) {
                let too_many =
                    |last| sizes.with_experts(&layers, &(start..last as usize + 1)) > room;
                let stop = first_where(start as u64..most as u64, too_many) as usize;
                let entry: &mut Option<Vec<DeviceRuns>> = &mut next[layers.end];
                if entry
                    .as_deref()
                    .is_none_or(|other| experts_placed(other) < stop)
                {
                    *entry = Some([path.as_slice(), &[(layers, start..stop)]].concat());
                }
            }
        }
        best = next;
    }

    let path = best[end]
        .take()
        .filter(|path| experts_placed(path) == end)?;
    for (device, (layers, experts)) in devices.into_iter().zip(path) {
        plan.devices[device] = Contents::running(layers, sizes);
        plan.devices[device].hold_experts(experts, sizes);
    }
    Some(plan)
}

fn experts_placed(path: &[DeviceRuns]) -> usize {
    path.last().map_or(0, |(_, experts)| experts.end)
}
