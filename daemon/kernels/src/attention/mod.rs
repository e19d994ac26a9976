//! Attention over the KV cache.
//!
//! Only the keys that a token can see are read, each once for all heads that share it, and sums are
//! kept in 32 bits. Many queries on the same keys take the [`wide`] kernel, and a few the
//! [`narrow`] one. Where that makes too few items for the threads, the keys are split too.

mod cache;
mod mask;
mod narrow;
mod operands;
mod softmax;
mod tile;
mod wide;

use std::cell::RefCell;

pub use cache::KvCache;
use mask::Mask;
pub use operands::Attention;
use softmax::Partial;
use tile::{Keys, Tile};

use crate::simd::{Kernel, Simd, compiled};
use crate::team::{self, Shared, WorkQueue};

/// Fewer keys than this are not worth an item.
const SHORTEST_SPLIT: usize = 64;

/// Kept from call to call.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    mask: Mask,
    tiles: Vec<Tile>,
    /// By query and split: a peak, a total and the values.
    partials: Vec<f32>,
}

thread_local! {
    /// An item's positions, and the floats that it works in.
    static SCRATCH: RefCell<(Vec<u32>, Vec<f32>)> = RefCell::default();
}

pub(crate) struct Attend<'a> {
    pub attention: &'a Attention<'a>,
    pub threads: usize,
    pub buffers: &'a mut Buffers,
    pub output: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    fn run<S: Simd>(self) {
        let (attention, threads, output) = (self.attention, self.threads, self.output);
        let Buffers {
            mask,
            tiles,
            partials,
        } = self.buffers;
        let (heads, width) = (attention.queries.count, attention.values.heads.width);
        let queries = attention.queries.positions * heads;
        assert!(attention.is_valid() && output.len() == queries * width);

        mask.read::<S>(attention, threads);
        cut::<S>(attention, mask, tiles);
        let most_splits = attention.keys.heads.positions.div_ceil(SHORTEST_SPLIT);
        let splits = if threads == 1 {
            1
        } else {
            (2 * threads).div_ceil(tiles.len()).min(most_splits)
        };
        let record = width + 2;
        partials.resize(
            if splits > 1 {
                queries * splits * record
            } else {
                0
            },
            0.0,
        );

        let (partials, output) = (Shared(partials.as_mut_ptr()), Shared(output.as_mut_ptr()));
        let sink = |query: usize| attention.sinks.map(|sinks| sinks[query % heads]);
        // SAFETY: the row exists, and is asked for once: by its query's one item, or its merge.
        let result = |query: usize| unsafe {
            std::slice::from_raw_parts_mut(output.at(query * width), width)
        };
        let items = WorkQueue::new(tiles.len() * splits);
        let merges = WorkQueue::new(attention.queries.positions);
        let (mask, tiles) = (&*mask, &*tiles);
        team::run(threads, |member| {
            SCRATCH.with_borrow_mut(|(positions, memory)| {
                while let Some(item) = items.take() {
                    // Late tokens see the most keys, so they go first.
                    let (tile, split) = (&tiles[tiles.len() - 1 - item / splits], item % splits);
                    let plain = mask.list(tile.tokens.clone(), positions);
                    let [start, end] =
                        [split, split + 1].map(|split| positions.len() * split / splits);
                    let keys = Keys {
                        positions: &positions[start..end],
                        plain: plain.clamp(start, end) - start,
                    };
                    let mut emit = |token: usize, head: usize, partial: Partial| {
                        let query = token * heads + head;
                        if splits == 1 {
                            return compiled!(
                                S,
                                softmax::merge(
                                    std::iter::once(partial),
                                    sink(query),
                                    result(query)
                                )
                            );
                        }
                        // SAFETY: the record exists, and is this item's alone.
                        let to = unsafe {
                            std::slice::from_raw_parts_mut(
                                partials.at((query * splits + split) * record),
                                record,
                            )
                        };
                        (to[0], to[1]) = (partial.peak, partial.total);
                        to[2..].copy_from_slice(&partial.values[..width]);
                    };
                    let kernel = if tile.is_wide {
                        wide::attend::<S>
                    } else {
                        narrow::attend::<S>
                    };
                    kernel(attention, tile, keys, memory, &mut emit);
                }
            });
            if splits > 1 {
                member.barrier();
                for query in std::iter::from_fn(|| merges.take())
                    .flat_map(|token| token * heads..(token + 1) * heads)
                {
                    // SAFETY: all records have been written.
                    let records = unsafe {
                        std::slice::from_raw_parts(
                            partials.at(query * splits * record),
                            splits * record,
                        )
                    };
                    let partials = records.chunks(record).map(|from| Partial {
                        peak: from[0],
                        total: from[1],
                        values: &from[2..],
                    });
                    compiled!(S, softmax::merge(partials, sink(query), result(query)));
                }
            }
        });
    }
}

/// Divides the queries into tiles, each within one sequence.
fn cut<S: Simd>(attention: &Attention, mask: &Mask, tiles: &mut Vec<Tile>) {
    let count = attention.queries.positions;
    let heads = attention.queries.count;
    let sharing = attention.sharing();
    let heads_at_once = sharing.div_ceil(sharing.div_ceil(wide::MOST_QUERIES));
    tiles.clear();
    let mut start = 0;
    while start < count {
        let limit = count.min(start + wide::MOST_QUERIES / heads_at_once);
        let tokens = start
            ..(start + 1..limit)
                .find(|&token| !mask.follows(token))
                .unwrap_or(limit);
        start = tokens.end;
        if tokens.len() * heads_at_once < 2 * S::LANES {
            tiles.extend(tokens.map(|token| Tile {
                tokens: token..token + 1,
                heads: 0..heads,
                is_wide: false,
            }));
            continue;
        }
        for shared in (0..heads).step_by(sharing) {
            tiles.extend((0..sharing).step_by(heads_at_once).map(|first| Tile {
                tokens: tokens.clone(),
                heads: shared + first..shared + sharing.min(first + heads_at_once),
                is_wide: true,
            }));
        }
    }
}
