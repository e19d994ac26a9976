//! Places the routed experts: whole layers in the hot pool, or else the executor's tiers.

use berth_api::size_text;

use crate::cut::{self, Run, lowest_share, share};
use crate::layout::{Layout, Load};
use crate::{ExpertRun, Strategy};

/// On a tight device the executor gets this fraction of its scratch, and works in rounds.
const TIGHT_SCRATCH: u64 = 8;

/// Full scratch, and a stream, may each take this fraction of a room that experts could use.
const LUXURY: u64 = 4;

/// Puts every layer's experts on `hot` as plain engine tensors, if they fit.
pub fn whole<'a>(mut layout: Layout<'a>, hot: &[usize]) -> Option<Layout<'a>> {
    let sizes = &layout.task.sizes;
    (layout.host.scratch, layout.host.cold) = (0, 0);
    let rooms = layout.rooms(hot);
    let share = |lane: usize, run: &Run| {
        let load = &layout.loads[hot[lane]];
        let buffer = sizes.compute.experts.saturating_sub(load.buffer);
        match sizes.experts.of(run) {
            0 => 0.0,
            experts => share(load.total() + buffer + experts, load.total() + rooms[lane]),
        }
    };
    let runs = cut::cut(sizes.all(), hot.len(), strategy(&layout, hot), &share)?;
    for (&device, run) in hot.iter().zip(runs) {
        layout.loads[device].hold_experts(run, sizes);
    }
    Some(layout)
}

/// Gives the experts to the executor: caches in the hot pool, the cold list, and then the host.
pub fn tiers(layout: Layout) -> Layout {
    let arrange = |mut layout| {
        fill_caches(&mut layout);
        fill_cold(&mut layout);
        layout
    };
    let mut tiered = arrange(layout.clone());
    if tiered.experts_on_host() > 0 {
        tiered = arrange(with_stream(layout));
    }
    if tiered.task.request.settings.mmap {
        tiered.host.cold = tiered.experts_on_host();
    }
    tiered
}

fn strategy(layout: &Layout, hot: &[usize]) -> Strategy {
    let task = layout.task;
    (task.pools.hot).strategy(task.request.policy.hot_strategy, hot, task.devices())
}

/// The scratch that a device with this much room still has to get before it serves the executor.
fn scratch_due(layout: &Layout, device: usize, room: u64) -> u64 {
    let full = layout.task.sizes.scratch;
    if layout.loads[device].scratch > 0 {
        0
    } else if full <= room / LUXURY {
        full
    } else {
        full / TIGHT_SCRATCH
    }
}

fn with_stream(mut layout: Layout) -> Layout {
    let (pools, stream) = (layout.task.pools, layout.task.sizes.stream);
    let mut dense = pools.dense.all().iter();
    let first_dense = dense.find(|&&device| !layout.loads[device].layers.is_empty());
    if let Some(&device) = first_dense.or(pools.hot.all().first()) {
        let room = layout.room(device);
        let scratch = scratch_due(&layout, device, room);
        let holds_experts = pools.hot.all().contains(&device) || pools.cold.contains(&Some(device));
        let limit = if holds_experts { room / LUXURY } else { room };
        if stream <= limit && stream + scratch <= room {
            let load = &mut layout.loads[device];
            (load.stream, load.scratch) = (stream, scratch);
        }
    }
    layout
}

/// A hot device, before it has a cache.
struct Candidate {
    device: usize,
    scratch: u64,
    /// With the scratch.
    taken: u64,
    room: u64,
}

fn fill_caches(layout: &mut Layout) {
    let task = layout.task;
    let (sizes, hot) = (&task.sizes, task.pools.hot.all());
    let limit = task.request.policy.hot_budget.unwrap_or(u64::MAX);
    let wanted = sizes.all_experts().min(limit);
    let mut candidates: Vec<Candidate> = (hot.iter().zip(layout.rooms(hot)))
        .map(|(&device, room)| {
            let scratch = scratch_due(layout, device, room);
            Candidate {
                device,
                scratch,
                taken: layout.loads[device].total() + scratch,
                room: room.saturating_sub(scratch),
            }
        })
        .collect();

    let strategy = strategy(layout, hot);
    let caches = loop {
        let caches = share_out(wanted, &candidates, strategy);
        let smallest = (0..caches.len()).rev().min_by_key(|&lane| caches[lane]);
        let Some(lane) = smallest.filter(|&lane| caches[lane] < sizes.least_cache) else {
            break caches;
        };
        let dropped = candidates.remove(lane);
        let cause = if dropped.room < sizes.least_cache {
            format!("it has {} left", size_text(dropped.room))
        } else {
            format!("its part of the cache is {}", size_text(caches[lane]))
        };
        layout.passed_over.push(format!(
            "\"{}\" caches no experts: {cause}, and one token's experts take {}.",
            task.devices()[dropped.device].name,
            size_text(sizes.least_cache),
        ));
    };
    for (candidate, cache) in candidates.iter().zip(caches) {
        let load = &mut layout.loads[candidate.device];
        load.cache = cache;
        load.scratch += candidate.scratch;
    }
}

/// Divides up to `wanted` bytes among the candidates.
fn share_out(wanted: u64, candidates: &[Candidate], strategy: Strategy) -> Vec<u64> {
    let up_to = |level: f64| {
        candidates.iter().map(move |candidate| {
            let full = (level * (candidate.taken + candidate.room) as f64) as u64;
            full.saturating_sub(candidate.taken).min(candidate.room)
        })
    };
    let wanted = wanted.min(up_to(f64::MAX).sum());
    let (floor, ceiling) = match strategy {
        Strategy::Fill => (0.0, f64::MAX),
        Strategy::Balanced => {
            let level = lowest_share(|level| up_to(level).sum::<u64>() >= wanted);
            (level.next_down(), level)
        }
    };
    let mut left = wanted - up_to(floor).sum::<u64>();
    let parts = up_to(floor).zip(up_to(ceiling)).map(|(least, most)| {
        let more = left.min(most - least);
        left -= more;
        least + more
    });
    parts.collect()
}

fn fill_cold(layout: &mut Layout) {
    let task = layout.task;
    let least = task.request.policy.cold_min_memory;
    let layers = (0..).zip(&task.sizes.survey.layers);
    let mut waiting: Vec<(ExpertRun, u64)> = layers
        .filter_map(|(layer, content)| {
            let all = content.experts?;
            let experts = 0..all.count;
            Some((ExpertRun { layer, experts }, all.each()))
        })
        .collect();

    for &member in &task.pools.cold {
        let Some(index) = member else {
            let host = take(&mut waiting, layout.pool_room().unwrap_or(0));
            if task.request.settings.mmap {
                layout.host.cold = host.cold;
            }
            continue;
        };
        let (device, room) = (&task.devices()[index], layout.room(index));
        let cause = if waiting.is_empty() {
            "the places before it in `cold` hold them all".to_owned()
        } else if device.memory < least {
            let (memory, least) = (size_text(device.memory), size_text(least));
            format!("it has {memory} of memory, less than `cold_min_memory` ({least})")
        } else {
            let scratch = scratch_due(layout, index, room);
            let taken = take(&mut waiting, room.saturating_sub(scratch));
            if taken.cold > 0 {
                let load = &mut layout.loads[index];
                (load.cold, load.cold_runs) = (taken.cold, taken.cold_runs);
                load.scratch += scratch;
                continue;
            }
            format!("it has only {} left", size_text(room))
        };
        let note = format!(
            "\"{}\" is passed over for cold experts: {cause}.",
            device.name
        );
        layout.passed_over.push(note);
    }
}

/// Takes as many as fit in `room` from the front of the waiting runs, each with its experts' size.
fn take(waiting: &mut Vec<(ExpertRun, u64)>, room: u64) -> Load {
    let mut taken = Load::default();
    for (run, each) in waiting.iter_mut() {
        let count = ((room - taken.cold) / *each).min(run.experts.len() as u64);
        let end = run.experts.start + count as u32;
        if count > 0 {
            taken.cold += count * *each;
            taken.cold_runs.push(ExpertRun {
                layer: run.layer,
                experts: run.experts.start..end,
            });
        }
        run.experts.start = end;
        if !run.experts.is_empty() {
            break;
        }
    }
    waiting.retain(|(run, _)| !run.experts.is_empty());
    taken
}
