//! Places the routed experts: whole layers in the hot pool, or else the executor's tiers.

use berth_api::size_text;

use crate::cut::{self, Run, fullness, lowest_fullness};
use crate::partial::{Contents, PartialPlan};
use crate::{DeviceKind, ExpertRun, Strategy};

/// On a tight device the executor gets this fraction of its scratch, and works in rounds.
const TIGHT_SCRATCH: u64 = 8;

/// Full scratch, and a stream, may each take the room that experts could use, divided by this.
const BUFFER_DIVISOR: u64 = 4;

/// Where a model nearly fits, its cached layers lack one part in this many of their experts. Fewer
/// such layers would each miss more often, and more would each cost a look at the router's choice.
const SHORTAGE: u64 = 4;

/// Puts every layer's experts on `hot` as plain engine tensors, if they fit.
pub fn whole<'a>(mut plan: PartialPlan<'a>, hot: &[usize]) -> Option<PartialPlan<'a>> {
    let sizes = &plan.problem.sizes;
    (plan.host.scratch, plan.host.cold) = (0, 0);
    let rooms = plan.rooms(hot);
    let fullness = |bin: usize, run: &Run| {
        let held = &plan.devices[hot[bin]];
        let buffer = sizes.compute.experts.saturating_sub(held.buffer);
        match sizes.experts.of(run) {
            0 => 0.0,
            experts => fullness(held.total() + buffer + experts, held.total() + rooms[bin]),
        }
    };
    let runs = cut::cut(
        sizes.all(),
        hot.len(),
        plan.problem.hot_strategy(hot),
        &fullness,
    )?;
    for (&device, run) in hot.iter().zip(runs) {
        plan.devices[device].hold_experts(run, sizes);
    }
    Some(plan)
}

/// Gives the experts to the executor: caches in the hot pool, the cold list, and then the host.
pub fn tiers(plan: PartialPlan) -> PartialPlan {
    let arrange = |mut plan| {
        fill_caches(&mut plan);
        fill_cold(&mut plan);
        plan
    };
    let (plain, streaming) = (arrange(plan.clone()), arrange(with_streams(plan)));
    let is_crowded = plain.experts_on_host() == 0 && streaming.experts_on_host() > 0;
    let mut tiered = if is_crowded { plain } else { streaming };
    drop_idle_streams(&mut tiered);
    let whole = keep_layers_whole(&mut tiered);
    match tiered.problem.input.settings.mmap {
        true => tiered.host.cold = tiered.experts_on_host(),
        false => tiered.host.cold -= whole,
    }
    tiered
}

/// Turns most of a cache that nearly holds its device's own layers into whole layers, from the first
/// on. Gives their bytes.
fn keep_layers_whole(plan: &mut PartialPlan) -> u64 {
    let (sizes, has_cold) = (&plan.problem.sizes, plan.sum(|held| held.cold) > 0);
    for held in plan.devices.iter_mut().filter(|_| !has_cold) {
        let own = sizes.experts.of(&held.layers);
        let cached = SHORTAGE * own.saturating_sub(held.cache);
        let fits = |end: &usize| {
            let whole = sizes.experts.of(&(held.layers.start..*end));
            whole + cached <= own && whole + sizes.least_cache <= held.cache
        };
        if let Some(end) = (held.layers.start..=held.layers.end).rev().find(fits) {
            held.hold_experts(held.layers.start..end, sizes);
            held.cache -= held.whole;
        }
    }
    plan.sum(|held| held.whole)
}

/// The scratch that a device with this much room still has to get before it serves the executor.
fn scratch_due(plan: &PartialPlan, device: usize, room: u64) -> u64 {
    let full = plan.problem.sizes.scratch;
    if plan.devices[device].scratch > 0 {
        0
    } else if full <= room / BUFFER_DIVISOR {
        full
    } else {
        full / TIGHT_SCRATCH
    }
}

/// The device that streams the host's experts for layers whose own device cannot.
fn first_streamer(plan: &PartialPlan) -> Option<usize> {
    let (pools, margins) = (plan.problem.pools, plan.problem.margins);
    let dense = (pools.dense.all().iter()).filter(|&&it| !plan.devices[it].layers.is_empty());
    let is_able = |&it: &usize| margins.refusal(&plan.problem.devices()[it].name).is_none();
    dense.chain(pools.hot.all()).copied().find(is_able)
}

/// Gives one to the first streamer, and to each other local GPU that runs layers or may hold experts.
fn with_streams(mut plan: PartialPlan) -> PartialPlan {
    let (problem, first) = (plan.problem, first_streamer(&plan));
    let (pools, sizes) = (problem.pools, &problem.sizes);
    for index in pools.devices() {
        let (device, room) = (&problem.devices()[index], plan.room(index));
        let holds_experts = pools.hot.all().contains(&index) || pools.cold.contains(&Some(index));
        let is_wanted = (device.kind != DeviceKind::Remote
            && problem.margins.refusal(&device.name).is_none())
            && (holds_experts || !plan.devices[index].layers.is_empty());
        let scratch = scratch_due(&plan, index, room);
        let limit = if holds_experts {
            room / BUFFER_DIVISOR
        } else {
            room
        };
        let stream = sizes.stream.min(limit).min(room.saturating_sub(scratch));
        if (is_wanted || Some(index) == first) && stream >= sizes.least_stream {
            let held = &mut plan.devices[index];
            (held.stream, held.scratch) = (stream, scratch);
        }
    }
    plan
}

/// Takes them back from devices that got no experts, and would stream none of the host's.
fn drop_idle_streams(plan: &mut PartialPlan) {
    let (first, streams) = (first_streamer(plan), plan.experts_on_host() > 0);
    for (index, held) in plan.devices.iter_mut().enumerate() {
        let is_streamer = streams && (Some(index) == first || !held.layers.is_empty());
        if held.cache + held.cold == 0 && !is_streamer {
            (held.stream, held.scratch) = (0, 0);
        }
    }
}

/// A hot device, before it has a cache.
struct CacheCandidate {
    device: usize,
    scratch: u64,
    /// With the scratch.
    taken: u64,
    room: u64,
}

fn fill_caches(plan: &mut PartialPlan) {
    let problem = plan.problem;
    let (sizes, hot) = (&problem.sizes, problem.pools.hot.all());
    let limit = problem.input.policy.hot_budget.unwrap_or(u64::MAX);
    let wanted = sizes.all_experts().min(limit);
    let mut candidates: Vec<CacheCandidate> = (hot.iter().zip(plan.rooms(hot)))
        .map(|(&device, room)| {
            let scratch = scratch_due(plan, device, room);
            CacheCandidate {
                device,
                scratch,
                taken: plan.devices[device].total() + scratch,
                room: room.saturating_sub(scratch),
            }
        })
        .collect();

    let strategy = problem.hot_strategy(hot);
    let caches = loop {
        let caches = divide_cache(wanted, &candidates, strategy);
        let smallest = (0..caches.len()).rev().min_by_key(|&bin| caches[bin]);
        let Some(bin) = smallest.filter(|&bin| caches[bin] < sizes.least_cache) else {
            break caches;
        };
        let dropped = candidates.remove(bin);
        let cause = if dropped.room < sizes.least_cache {
            format!("it has {} left", size_text(dropped.room))
        } else {
            format!("its part of the cache is {}", size_text(caches[bin]))
        };
        plan.passed_over.push(format!(
            "\"{}\" caches no experts: {cause}, and one token's experts take {}.",
            problem.devices()[dropped.device].name,
            size_text(sizes.least_cache),
        ));
    };
    for (candidate, cache) in candidates.iter().zip(caches) {
        let held = &mut plan.devices[candidate.device];
        held.cache = cache;
        held.scratch += candidate.scratch;
    }
}

/// Divides up to `wanted` bytes among the candidates.
fn divide_cache(wanted: u64, candidates: &[CacheCandidate], strategy: Strategy) -> Vec<u64> {
    let up_to = |level: f64| {
        candidates.iter().map(move |candidate| {
            let full = (level * (candidate.taken + candidate.room) as f64) as u64;
            full.saturating_sub(candidate.taken).min(candidate.room)
        })
    };
    let wanted = wanted.min(up_to(f64::MAX).sum());
    let (low, high) = match strategy {
        Strategy::Fill => (0.0, f64::MAX),
        Strategy::Balanced => {
            let level = lowest_fullness(|level| up_to(level).sum::<u64>() >= wanted);
            (level.next_down(), level)
        }
    };
    let mut left = wanted - up_to(low).sum::<u64>();
    let parts = up_to(low).zip(up_to(high)).map(|(least, most)| {
        let more = left.min(most - least);
        left -= more;
        least + more
    });
    parts.collect()
}

fn fill_cold(plan: &mut PartialPlan) {
    let problem = plan.problem;
    let least = problem.input.policy.cold_min_memory;
    let layers = (0..).zip(&problem.sizes.survey.layers);
    let mut waiting: Vec<(ExpertRun, u64)> = layers
        .filter_map(|(layer, content)| {
            let all = content.experts?;
            let experts = 0..all.count;
            Some((ExpertRun { layer, experts }, all.each()))
        })
        .collect();

    for &member in &problem.pools.cold {
        let Some(index) = member else {
            let host = take(&mut waiting, plan.ram_room().unwrap_or(0));
            if problem.input.settings.mmap {
                plan.host.cold = host.cold;
            }
            continue;
        };
        let (device, room) = (&problem.devices()[index], plan.room(index));
        let cause = if waiting.is_empty() {
            "the places before it in `cold` hold them all".to_owned()
        } else if device.memory < least {
            let (memory, least) = (size_text(device.memory), size_text(least));
            format!("it has {memory} of memory, less than `cold_min_memory` ({least})")
        } else {
            let scratch = scratch_due(plan, index, room);
            let taken = take(&mut waiting, room.saturating_sub(scratch));
            if taken.cold > 0 {
                let held = &mut plan.devices[index];
                (held.cold, held.cold_runs) = (taken.cold, taken.cold_runs);
                held.scratch += scratch;
                continue;
            }
            format!("it has only {} left", size_text(room))
        };
        let note = format!(
            "\"{}\" is passed over for cold experts: {cause}.",
            device.name
        );
        plan.passed_over.push(note);
    }
}

/// Takes as many as fit in `room` from the front of the waiting runs, each with its experts' size.
fn take(waiting: &mut Vec<(ExpertRun, u64)>, room: u64) -> Contents {
    let mut taken = Contents::default();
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
