//! Attention for one token, which is bound by reading the cache.
//!
//! A chunk of keys is taken through all heads, so that the cache is read in the order in which it
//! lies. Lanes run along a row, and each load serves several of the heads that share it.

use super::cache::KvPrefetcher;
use super::softmax::{self, NO_PEAK, Partial};
use super::tile::{Emit, Keys, Tile, carve};
use super::{Attention, KvCache, mask};
use crate::Format;
use crate::formats::{F16, F32, Float};
use crate::product::float::{ROWS, TOKENS as HEADS, dots};
use crate::simd::{Floats, MOST_LANES, Simd, compiled, each};

/// Keys that are weighed together.
const CHUNK: usize = 32;
/// Vectors of a row that are mixed together.
const SPAN: usize = 4;

/// One head's rows for a chunk. Past the last key, that one is repeated.
struct Rows {
    at: [*const u8; CHUNK],
    /// A multiple of the lanes.
    width: usize,
}

impl Rows {
    /// Where they lie in the cache, or else widened into `buffer`.
    #[inline(always)]
    fn new<S: Simd>(
        cache: &KvCache,
        positions: &[u32],
        head: usize,
        buffer: Option<&mut [f32]>,
    ) -> Self {
        let (mut at, last) = ([std::ptr::null(); CHUNK], positions.len() - 1);
        if let Some(buffer) = buffer {
            cache.widen::<S>(positions, head, buffer);
            for (key, at) in at.iter_mut().enumerate() {
                *at = buffer
                    .as_ptr()
                    .wrapping_add(key.min(last) * cache.widened_stride())
                    .cast();
            }
        } else {
            let first = cache.heads.from(0, head).as_ptr();
            for (key, at) in at.iter_mut().enumerate() {
                *at = first
                    .wrapping_add(positions[key.min(last)] as usize * cache.heads.position_stride);
            }
        }
        Self {
            at,
            width: cache.heads.width.next_multiple_of(S::LANES),
        }
    }
}

/// One head's rows for a chunk of keys.
struct Chunk<'a> {
    attention: &'a Attention<'a>,
    keys: Rows,
    values: Rows,
    count: usize,
    /// Absent where all are zero.
    biases: Option<&'a [f32; CHUNK]>,
}

/// The buffers of some heads, from the first.
struct State<'a> {
    queries: &'a [f32],
    results: &'a mut [f32],
    peaks: &'a mut [f32],
    /// A vector for each.
    totals: &'a mut [f32],
}

pub(super) fn attend<S: Simd>(
    attention: &Attention,
    tile: &Tile,
    visible: Keys,
    memory: &mut Vec<f32>,
    emit: Emit,
) {
    let (keys, values) = (&attention.keys, &attention.values);
    let token = tile.tokens.start;
    let heads = attention.queries.count;
    let sharing = attention.sharing();
    let [key_width, value_width] =
        [keys, values].map(|cache| cache.heads.width.next_multiple_of(S::LANES));
    let in_place = [keys, values]
        .iter()
        .all(|cache| cache.format == Format::F16 && cache.heads.width.is_multiple_of(S::LANES));
    let [queries, results, peaks, totals, key_rows, value_rows] = carve(
        memory,
        [
            heads * key_width,
            heads * value_width,
            heads,
            heads * S::LANES,
            CHUNK * keys.widened_stride(),
            CHUNK * values.widened_stride(),
        ],
    );
    queries.fill(0.0);
    results.fill(0.0);
    peaks.fill(NO_PEAK);
    totals.fill(0.0);
    let factor = attention.query_factor();
    for (head, to) in queries.chunks_mut(key_width).enumerate() {
        let query = &attention.queries.from(token, head)[..keys.heads.width];
        to.iter_mut()
            .zip(query)
            .for_each(|(to, value)| *to = value * factor);
    }

    let next = visible.positions.get(CHUNK..).unwrap_or_default();
    // Each run of rows that is read prefetches its share of the next chunk.
    let passes = sharing.div_ceil(HEADS);
    let spans = (value_width / (SPAN * S::LANES)).max(1);
    let mut upcoming = [(keys, passes), (values, passes * spans)].map(|(cache, reads)| {
        KvPrefetcher::new(
            cache,
            next,
            0..keys.heads.count,
            (ROWS * cache.row_bytes()).div_ceil(reads),
        )
    });
    for (index, positions) in visible.positions.chunks(CHUNK).enumerate() {
        let mut biases = [f32::NEG_INFINITY; CHUNK];
        let is_plain = (index + 1) * CHUNK <= visible.plain;
        if !is_plain {
            let row = attention.biases(token);
            biases
                .iter_mut()
                .zip(positions)
                .for_each(|(to, &position)| *to = mask::bias(row[position as usize]));
        }
        for shared in 0..keys.heads.count {
            let chunk = Chunk {
                attention,
                keys: Rows::new::<S>(keys, positions, shared, (!in_place).then_some(key_rows)),
                values: Rows::new::<S>(
                    values,
                    positions,
                    shared,
                    (!in_place).then_some(value_rows),
                ),
                count: positions.len(),
                biases: (!is_plain).then_some(&biases),
            };
            for pass in 0..passes {
                let [first, end] =
                    [pass, pass + 1].map(|pass| shared * sharing + sharing * pass / passes);
                let state = State {
                    queries: &queries[first * key_width..end * key_width],
                    results: &mut results[first * value_width..end * value_width],
                    peaks: &mut peaks[first..end],
                    totals: &mut totals[first * S::LANES..end * S::LANES],
                };
                let run = match (in_place, end - first) {
                    (true, 1) => weigh::<S, F16, 1>,
                    (true, _) => weigh::<S, F16, HEADS>,
                    (false, 1) => weigh::<S, F32, 1>,
                    (false, _) => weigh::<S, F32, HEADS>,
                };
                // SAFETY: the rows are of this type. The attention is valid, so they lie within the
                // cache or the buffers.
                unsafe { run(&chunk, state, &mut upcoming) };
            }
        }
    }

    for (head, (values, totals)) in results
        .chunks(value_width)
        .zip(totals.chunks(S::LANES))
        .enumerate()
    {
        emit(
            token,
            head,
            Partial {
                peak: peaks[head],
                total: totals.iter().sum(),
                values,
            },
        );
    }
}

/// Adds a chunk of keys to the results of `H` heads that share them.
///
/// # Safety
/// The chunk's rows can be read as this type.
unsafe fn weigh<S: Simd, F: Float, const H: usize>(
    chunk: &Chunk,
    state: State,
    [next_keys, next_values]: &mut [KvPrefetcher; 2],
) {
    compiled!(S, {
        let Chunk {
            attention,
            keys,
            values,
            count,
            biases,
        } = chunk;
        let State {
            queries,
            results,
            peaks,
            totals,
        } = state;
        let queries = each!(head in H => queries[head * keys.width..][..keys.width].as_ptr());
        let mut scores = [[0.0; CHUNK]; H];
        for (index, &rows) in keys
            .at
            .as_chunks()
            .0
            .iter()
            .take(count.div_ceil(ROWS))
            .enumerate()
        {
            next_keys.fetch::<S>();
            // SAFETY: the caller's promise, and the queries are as wide.
            let dots = unsafe { dots::<S, F, H>(rows, queries, keys.width, None) };
            each!(head in H => scores[head][index * ROWS..][..ROWS].copy_from_slice(&dots[head]));
        }

        let fades = each!(head in H => {
            let mut highest = Floats::<S>::all(peaks[head]);
            for (index, scores) in scores[head].chunks_exact_mut(S::LANES).enumerate() {
                let mut score = attention.capped(Floats::<S>::load(scores));
                if let Some(biases) = biases {
                    score = softmax::biased(score, Floats::load(&biases[index * S::LANES..]));
                }
                score.store(scores);
                highest = highest.max(score);
            }
            let earlier = Floats::all(peaks[head]);
            let lanes: [f32; MOST_LANES] = highest.lanes();
            let higher = |peak, &lane| if lane > peak { lane } else { peak };
            peaks[head] = lanes[1..S::LANES].iter().fold(lanes[0], higher);
            let (peak, totals) = (Floats::all(peaks[head]), &mut totals[head * S::LANES..]);
            let fade = softmax::weight(earlier, peak);
            let mut total = Floats::load(totals) * fade;
            for scores in scores[head].chunks_exact_mut(S::LANES) {
                let weight = softmax::weight(Floats::load(scores), peak);
                weight.store(scores);
                total = total + weight;
            }
            total.store(totals);
            fade
        });

        let spans = values.width / (SPAN * S::LANES);
        // SAFETY: the caller's promise, and the columns lie within the width.
        unsafe {
            for span in 0..spans {
                mix::<S, F, H, SPAN>(
                    values,
                    *count,
                    &scores,
                    fades,
                    results,
                    span * SPAN * S::LANES,
                    next_values,
                );
            }
            for vector in spans * SPAN..values.width / S::LANES {
                mix::<S, F, H, 1>(
                    values,
                    *count,
                    &scores,
                    fades,
                    results,
                    vector * S::LANES,
                    next_values,
                );
            }
        }
    })
}

/// Adds the weighted values to `V` vectors of each head's result.
///
/// # Safety
/// As for [`weigh`], and the columns exist.
#[inline(always)]
unsafe fn mix<S: Simd, F: Float, const H: usize, const V: usize>(
    values: &Rows,
    count: usize,
    weights: &[[f32; CHUNK]; H],
    fades: [Floats<S>; H],
    results: &mut [f32],
    column: usize,
    upcoming: &mut KvPrefetcher,
) {
    let place = |head: usize, vector: usize| head * values.width + column + vector * S::LANES;
    let mut sums = each!(head in H => each!(vector in V => {
        Floats::load(&results[place(head, vector)..]) * fades[head]
    }));
    for key in 0..count.min(CHUNK) {
        if key % ROWS == 0 {
            upcoming.fetch::<S>();
        }
        let weights = each!(head in H => Floats::all(weights[head][key]));
        each!(vector in V => {
            // SAFETY: the caller's promise.
            let value = unsafe { F::load::<S>(values.at[key], column + vector * S::LANES) };
            each!(head in H => sums[head][vector].add_product(value, weights[head]));
        });
    }
    each!(head in H => each!(vector in V => {
        sums[head][vector].store(&mut results[place(head, vector)..]);
    }));
}
