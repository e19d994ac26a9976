//! Places single tensors, for a pool that cannot hold the layers whole.
//!
//! The layers become a row of pieces, which is cut like a row of layers, so that a layer overflows
//! onto the next device. Where that fails too, the largest tensors are tried on every device.
//! Which arrangements are tried never depends on a budget, so more memory never loses a fit.

use std::cmp::Reverse;

use crate::Strategy;
use crate::cut::{self, Run, Sums, share};
use crate::layout::Layout;

/// The most ways to deal out the largest tensors that are tried.
const MAX_DEALS: usize = 4096;

#[derive(Clone, Copy)]
struct Piece<'a> {
    layer: usize,
    /// A movable tensor. `None` is the rest of the layer, which runs where this piece lies.
    tensor: Option<&'a str>,
    weights: u64,
    state: u64,
}

impl Piece<'_> {
    fn bytes(&self) -> u64 {
        self.weights + self.state
    }
}

pub fn spread<'a>(
    mut layout: Layout<'a>,
    devices: &[usize],
    strategy: Strategy,
) -> Option<Layout<'a>> {
    if devices.len() < 2 || layout.task.margins.whole_layers_only {
        return None;
    }
    let sizes = &layout.task.sizes;
    let buffer = sizes.buffer_for(&sizes.all());
    let rooms = layout.rooms(devices).into_iter();
    let rooms: Vec<u64> = rooms
        .map(|room| room.saturating_sub(buffer + sizes.survey.common))
        .collect();
    let pieces = pieces(&layout);
    if pieces.iter().map(Piece::bytes).sum::<u64>() > rooms.iter().sum() {
        return None;
    }
    let lanes = assign(&pieces, &rooms, strategy)?;

    let mut home = 0;
    for (piece, lane) in pieces.iter().zip(lanes) {
        let load = &mut layout.loads[devices[lane]];
        load.weights += piece.weights;
        load.state += piece.state;
        load.buffer = buffer;
        match piece.tensor {
            None => {
                home = lane;
                if load.layers.is_empty() {
                    load.layers.start = piece.layer;
                    if piece.layer != sizes.output() {
                        load.weights += sizes.survey.common;
                    }
                }
                load.layers.end = piece.layer + 1;
            }
            Some(name) if lane != home => load.tensors.push((piece.layer, name.to_owned())),
            Some(_) => {}
        }
    }
    Some(layout)
}

fn pieces<'a>(layout: &Layout<'a>) -> Vec<Piece<'a>> {
    let sizes = &layout.task.sizes;
    let mut pieces = Vec::new();
    for (layer, content) in sizes.survey.layers.iter().enumerate() {
        let movable = content.weights.iter().filter(|weight| weight.movable);
        pieces.push(Piece {
            layer,
            tensor: None,
            weights: content.weight_bytes() - movable.clone().map(|w| w.bytes).sum::<u64>(),
            state: sizes.state.of(&(layer..layer + 1)),
        });
        pieces.extend(movable.map(|weight| Piece {
            layer,
            tensor: Some(&weight.name),
            weights: weight.bytes,
            state: 0,
        }));
    }
    pieces
}

/// A lane for each piece, with as few pieces out of their row as can be.
fn assign(pieces: &[Piece], rooms: &[u64], strategy: Strategy) -> Option<Vec<usize>> {
    let mut largest: Vec<usize> = (0..pieces.len())
        .filter(|&piece| pieces[piece].tensor.is_some())
        .collect();
    largest.sort_by_key(|&piece| Reverse(pieces[piece].weights));
    largest.truncate(MAX_DEALS.ilog(rooms.len()) as usize);
    (0..=largest.len()).find_map(|count| deal(pieces, &largest[..count], rooms, strategy))
}

/// Tries the `loose` pieces on every lane, and cuts the others around them.
fn deal(
    pieces: &[Piece],
    loose: &[usize],
    rooms: &[u64],
    strategy: Strategy,
) -> Option<Vec<usize>> {
    let lanes = rooms.len();
    let row: Vec<usize> = (0..pieces.len()).filter(|p| !loose.contains(p)).collect();
    let sums = Sums::new(row.iter().map(|&piece| pieces[piece].bytes()));
    (0..lanes.pow(loose.len() as u32)).find_map(|deal| {
        // The digits of `deal`, in base `lanes`, say where each loose piece goes.
        let dealt = (0..)
            .zip(loose)
            .map(|(digit, &piece)| (piece, deal / lanes.pow(digit) % lanes));
        let mut taken = vec![0; lanes];
        for (piece, lane) in dealt.clone() {
            taken[lane] += pieces[piece].bytes();
        }
        if taken.iter().zip(rooms).any(|(taken, room)| taken > room) {
            return None;
        }
        let share = |lane: usize, run: &Run| match rooms[lane] {
            // Even a piece of no size needs the compute buffer, which did not fit here.
            0 => f64::MAX,
            room => share(taken[lane] + sums.of(run), room),
        };
        let runs = cut::cut(0..row.len(), lanes, strategy, &share)?;
        let in_row = (runs.into_iter().enumerate())
            .flat_map(|(lane, run)| row[run].iter().map(move |&piece| (piece, lane)));
        let mut assigned = vec![0; pieces.len()];
        for (piece, lane) in in_row.chain(dealt) {
            assigned[piece] = lane;
        }
        Some(assigned)
    })
}
