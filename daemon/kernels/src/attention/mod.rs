//! Attention over the KV cache.
//!
//! Only the keys that a token can see are read, each once for all heads that share it, and sums are
//! kept in 32 bits. Many queries on the same keys take the [`wide`] kernel, and a few the
//! [`narrow`] one. Where that makes too few tasks for the threads, each takes a part of the keys.

mod cache;
mod mask;
mod narrow;
mod softmax;
mod wide;

use std::cell::RefCell;
use std::ops::Range;

pub use cache::Cache;
use mask::Mask;
use softmax::Partial;

use crate::Heads;
use crate::simd::{Kernel, Simd, compiled};
use crate::team::{self, Shared, Tasks};

/// Fewer keys than this are not worth a task.
const SHORTEST_PART: usize = 64;

/// `softmax(cap(scale * queries · keys) + mask) · values`
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub queries: Heads<'a, f32>,
    /// Each head serves an equal run of the queries' heads.
    pub keys: Cache<'a>,
    pub values: Cache<'a>,
    /// A row of 16-bit floats for each query's position. Minus infinity hides a key.
    pub mask: &'a [u16],
    pub mask_stride: usize,
    pub scale: f32,
    /// Makes each score `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// For each head, a score that takes part in the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

impl Attention<'_> {
    fn is_valid(&self) -> bool {
        let (queries, keys, values) = (self.queries, self.keys.heads, self.values.heads);
        (queries.has_rows_of(queries.width) && self.keys.is_valid() && self.values.is_valid())
            && (keys.positions, keys.count, keys.width)
                == (values.positions, values.count, queries.width)
            && queries.count.is_multiple_of(keys.count)
    }

    /// How many of the queries' heads share one of the cache's.
    fn sharing(&self) -> usize {
        self.queries.count / self.keys.heads.count
    }

    #[inline(always)]
    fn biases(&self, token: usize) -> &[u16] {
        &self.mask[token * self.mask_stride..][..self.keys.heads.positions]
    }
}

/// Queries that are computed together.
#[derive(Clone, Debug)]
struct Tile {
    tokens: Range<usize>,
    heads: Range<usize>,
    is_wide: bool,
}

/// The keys of one task. The first `plain` are seen by all its tokens, with no bias.
#[derive(Clone, Copy)]
struct Keys<'a> {
    positions: &'a [u32],
    plain: usize,
}

/// Kept from call to call.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    mask: Mask,
    tiles: Vec<Tile>,
    /// By query and part: a peak, a total and the values.
    partials: Vec<f32>,
}

thread_local! {
    /// A task's positions, and the floats that it works in.
    static SCRATCH: RefCell<(Vec<u32>, Vec<f32>)> = RefCell::default();
}

/// Cuts buffers of these lengths out of `memory`, each at the start of a cache line.
fn carve<const N: usize>(memory: &mut Vec<f32>, lengths: [usize; N]) -> [&mut [f32]; N] {
    const LINE: usize = crate::simd::CACHE_LINE / size_of::<f32>();
    let needed = LINE
        + lengths
            .iter()
            .map(|length| length.next_multiple_of(LINE))
            .sum::<usize>();
    memory.resize(needed.max(memory.len()), 0.0);
    let start = memory.as_ptr().align_offset(crate::simd::CACHE_LINE);
    let mut rest = &mut memory[start..];
    lengths.map(|length| {
        &mut rest
            .split_off_mut(..length.next_multiple_of(LINE))
            .expect("there is room")[..length]
    })
}

pub(crate) struct Attend<'a> {
    pub attention: &'a Attention<'a>,
    pub threads: usize,
    pub buffers: &'a mut Buffers,
    pub output: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    fn run<S: Simd>(self) {
        let Self {
            attention,
            threads,
            buffers:
                Buffers {
                    mask,
                    tiles,
                    partials,
                },
            output,
        } = self;
        let (heads, width) = (attention.queries.count, attention.values.heads.width);
        let queries = attention.queries.positions * heads;
        assert!(attention.is_valid() && output.len() == queries * width);

        mask.read::<S>(attention, threads);
        cut::<S>(attention, mask, tiles);
        let most_parts = attention.keys.heads.positions.div_ceil(SHORTEST_PART);
        let parts = if threads == 1 {
            1
        } else {
            (2 * threads).div_ceil(tiles.len()).min(most_parts)
        };
        let record = width + 2;
        partials.resize(
            if parts > 1 {
                queries * parts * record
            } else {
                0
            },
            0.0,
        );

        let (partials, output) = (Shared(partials.as_mut_ptr()), Shared(output.as_mut_ptr()));
        let sink = |query: usize| attention.sinks.map(|sinks| sinks[query % heads]);
        // SAFETY: the row exists, and is asked for once: by its query's one task, or its merge.
        let result = |query: usize| unsafe {
            std::slice::from_raw_parts_mut(output.at(query * width), width)
        };
        let (tasks, merges) = (
            Tasks::new(tiles.len() * parts),
            Tasks::new(attention.queries.positions),
        );
        let (mask, tiles) = (&*mask, &*tiles);
        team::run(threads, |member| {
            SCRATCH.with_borrow_mut(|(positions, memory)| {
                while let Some(task) = tasks.take() {
                    // Late tokens see the most keys, so they go first.
                    let (tile, part) = (&tiles[tiles.len() - 1 - task / parts], task % parts);
                    let plain = mask.list(tile.tokens.clone(), positions);
                    let [start, end] = [part, part + 1].map(|part| positions.len() * part / parts);
                    let keys = Keys {
                        positions: &positions[start..end],
                        plain: plain.clamp(start, end) - start,
                    };
                    let mut deliver = |token: usize, head: usize, partial: Partial| {
                        let query = token * heads + head;
                        if parts == 1 {
                            return compiled!(
                                S,
                                softmax::merge(
                                    std::iter::once(partial),
                                    sink(query),
                                    result(query)
                                )
                            );
                        }
                        // SAFETY: the record exists, and is this task's alone.
                        let to = unsafe {
                            std::slice::from_raw_parts_mut(
                                partials.at((query * parts + part) * record),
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
                    kernel(attention, tile, keys, memory, &mut deliver);
                }
            });
            if parts > 1 {
                member.meet();
                for query in std::iter::from_fn(|| merges.take())
                    .flat_map(|token| token * heads..(token + 1) * heads)
                {
                    // SAFETY: all records have been written.
                    let records = unsafe {
                        std::slice::from_raw_parts(
                            partials.at(query * parts * record),
                            parts * record,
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

/// Takes what a token's head has gathered.
type Deliver<'a> = &'a mut dyn FnMut(usize, usize, Partial);

/// Divides the queries into tiles, each within one sequence.
fn cut<S: Simd>(attention: &Attention, mask: &Mask, tiles: &mut Vec<Tile>) {
    let (count, heads, sharing) = (
        attention.queries.positions,
        attention.queries.count,
        attention.sharing(),
    );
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
