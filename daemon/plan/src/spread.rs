//! Places single tensors, for a pool that cannot hold the layers whole.
//!
//! The layers become a row of items, which is cut like a row of layers, so that a layer overflows
//! onto the next device. Where that fails too, the largest tensors are tried on every device.
//! Which arrangements are tried never depends on a budget, so more memory never loses a fit.

use std::cmp::Reverse;

use crate::Strategy;
use crate::cut::{self, Run, Sums, fullness};
use crate::partial::PartialPlan;

/// The most ways to deal out the largest tensors that are tried.
const MAX_DEALS: usize = 4096;

#[derive(Clone, Copy)]
struct Item<'a> {
    layer: usize,
    /// A movable tensor. `None` is the rest of the layer, which runs where this item lies.
    tensor: Option<&'a str>,
    weights: u64,
    state: u64,
}

impl Item<'_> {
    fn bytes(&self) -> u64 {
        self.weights + self.state
    }
}

pub fn spread<'a>(mut plan: PartialPlan<'a>, devices: &[usize]) -> Option<PartialPlan<'a>> {
    if devices.len() < 2 || plan.problem.margins.whole_layers_only {
        return None;
    }
    let sizes = &plan.problem.sizes;
    let buffer = sizes.buffer_for(&sizes.all());
    let rooms = plan.rooms(devices).into_iter();
    let rooms: Vec<u64> = rooms
        .map(|room| room.saturating_sub(buffer + sizes.survey.common))
        .collect();
    let items = items(&plan);
    if items.iter().map(Item::bytes).sum::<u64>() > rooms.iter().sum() {
        return None;
    }
    let bins = assign(&items, &rooms, plan.problem.dense_strategy(devices))?;

    let mut layer_bin = 0;
    for (item, bin) in items.iter().zip(bins) {
        let held = &mut plan.devices[devices[bin]];
        held.weights += item.weights;
        held.state += item.state;
        held.buffer = buffer;
        match item.tensor {
            None => {
                layer_bin = bin;
                if held.layers.is_empty() {
                    held.layers.start = item.layer;
                    if item.layer != sizes.output() {
                        held.weights += sizes.survey.common;
                    }
                }
                held.layers.end = item.layer + 1;
            }
            Some(name) if bin != layer_bin => held.tensors.push((item.layer, name.to_owned())),
            Some(_) => {}
        }
    }
    Some(plan)
}

fn items<'a>(plan: &PartialPlan<'a>) -> Vec<Item<'a>> {
    let sizes = &plan.problem.sizes;
    let mut items = Vec::new();
    for (layer, content) in sizes.survey.layers.iter().enumerate() {
        let movable = content.weights.iter().filter(|weight| weight.movable);
        items.push(Item {
            layer,
            tensor: None,
            weights: content.weight_bytes() - movable.clone().map(|w| w.bytes).sum::<u64>(),
            state: sizes.state.of(&(layer..layer + 1)),
        });
        items.extend(movable.map(|weight| Item {
            layer,
            tensor: Some(&weight.name),
            weights: weight.bytes,
            state: 0,
        }));
    }
    items
}

/// A bin for each item, with as few items out of their row as can be.
fn assign(items: &[Item], rooms: &[u64], strategy: Strategy) -> Option<Vec<usize>> {
    let mut largest: Vec<usize> = (0..items.len())
        .filter(|&item| items[item].tensor.is_some())
        .collect();
    largest.sort_by_key(|&item| Reverse(items[item].weights));
    largest.truncate(MAX_DEALS.ilog(rooms.len()) as usize);
    (0..=largest.len()).find_map(|count| deal(items, &largest[..count], rooms, strategy))
}

/// Tries the `loose` items on every bin, and cuts the others around them.
fn deal(items: &[Item], loose: &[usize], rooms: &[u64], strategy: Strategy) -> Option<Vec<usize>> {
    let bins = rooms.len();
    let row: Vec<usize> = (0..items.len()).filter(|p| !loose.contains(p)).collect();
    let sums = Sums::new(row.iter().map(|&item| items[item].bytes()));
    (0..bins.pow(loose.len() as u32)).find_map(|deal| {
        // The digits of `deal`, in base `bins`, say where each loose item goes.
        let dealt = (0..)
            .zip(loose)
            .map(|(digit, &item)| (item, deal / bins.pow(digit) % bins));
        let mut taken = vec![0; bins];
        for (item, bin) in dealt.clone() {
            taken[bin] += items[item].bytes();
        }
        if taken.iter().zip(rooms).any(|(taken, room)| taken > room) {
            return None;
        }
        let fullness = |bin: usize, run: &Run| match rooms[bin] {
            // Even an item of no size needs the compute buffer, which did not fit here.
            0 => f64::MAX,
            room => fullness(taken[bin] + sums.of(run), room),
        };
        let runs = cut::cut(0..row.len(), bins, strategy, &fullness)?;
        let in_row = (runs.into_iter().enumerate())
            .flat_map(|(bin, run)| row[run].iter().map(move |&item| (item, bin)));
        let mut assigned = vec![0; items.len()];
        for (item, bin) in in_row.chain(dealt) {
            assigned[item] = bin;
        }
        Some(assigned)
    })
}
