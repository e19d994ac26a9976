//! Attention for many queries on the same keys: a prompt's, or those of latent attention.
//!
//! Each lane holds a query. Keys and values are widened once for all of them, and scoring and
//! mixing are then the same small product, in which no sum crosses lanes.

use super::Attention;
use super::cache::KvPrefetcher;
use super::mask::{self, HIDDEN};
use super::softmax::{self, NO_PEAK, Partial};
use super::tile::{Emit, Keys, Tile, carve};
use crate::simd::{CACHE_LINE, Floats, Simd, compiled, each};

pub(super) const MOST_QUERIES: usize = 96;
/// Keys that are weighed together.
const CHUNK: usize = 12 * ROWS;
/// The product's sums in registers: this many vectors of queries,
const VECTORS: usize = 2;
/// by this many keys or columns.
const ROWS: usize = 6;

/// Up to [`VECTORS`] vectors of queries. Each buffer is rows of that many lanes.
struct QueryBlock<'a> {
    /// A row for each column.
    queries: &'a [f32],
    results: &'a mut [f32],
    /// A row of peaks, and one of totals.
    softmax: &'a mut [f32],
    /// A row for each key that has biases.
    biases: &'a [f32],
}

/// Widened rows, as many as a multiple of [`ROWS`].
#[derive(Clone, Copy)]
struct Chunk<'a> {
    count: usize,
    keys: &'a [f32],
    key_stride: usize,
    values: &'a [f32],
    value_stride: usize,
}

pub(super) fn attend<S: Simd>(
    attention: &Attention,
    tile: &Tile,
    visible: Keys,
    memory: &mut Vec<f32>,
    emit: Emit,
) {
    let (keys, values) = (&attention.keys, &attention.values);
    let (key_width, value_width) = (keys.heads.width, values.heads.width.next_multiple_of(ROWS));
    let count = tile.tokens.len() * tile.heads.len();
    let head = tile.heads.start / attention.sharing();
    let (lanes, is_latent) = (VECTORS * S::LANES, values.is_part_of(keys));
    let padded = count.next_multiple_of(lanes);
    let key_stride = keys.widened_stride();
    let value_stride = if is_latent { keys } else { values }.widened_stride();
    let [
        queries,
        results,
        softmax,
        biases,
        scores,
        key_rows,
        value_rows,
        row,
    ] = carve(
        memory,
        [
            padded * key_width,
            padded * value_width,
            padded * 2,
            padded * CHUNK,
            lanes * CHUNK,
            CHUNK * key_stride + ROWS,
            if is_latent {
                0
            } else {
                CHUNK * value_stride + ROWS
            },
            value_width,
        ],
    );
    let token_and_head = |query: usize| {
        (
            tile.tokens.start + query / tile.heads.len(),
            tile.heads.start + query % tile.heads.len(),
        )
    };

    queries.fill(0.0);
    results.fill(0.0);
    biases.fill(0.0);
    for block in softmax.chunks_mut(2 * lanes) {
        block[..lanes].fill(NO_PEAK);
        block[lanes..].fill(0.0);
    }
    let factor = attention.query_factor();
    for query in 0..count {
        let (token, head) = token_and_head(query);
        let rows = queries[lane::<S>(query, key_width)..].chunks_mut(lanes);
        for (row, value) in rows.zip(&attention.queries.from(token, head)[..key_width]) {
            row[0] = value * factor;
        }
    }

    for (index, positions) in visible.positions.chunks(CHUNK).enumerate() {
        keys.widen::<S>(positions, head, key_rows);
        values.widen::<S>(positions, head, value_rows);
        let plain = visible
            .plain
            .saturating_sub(index * CHUNK)
            .min(positions.len());
        for (key, &position) in positions.iter().enumerate().skip(plain) {
            // Zero times NaN would reach the tokens that do not see this key, so its NaN goes to
            // the scores of those that do.
            let rows = if is_latent {
                &mut *key_rows
            } else {
                &mut *value_rows
            };
            let row = &mut rows[key * value_stride..][..values.heads.width];
            let is_spoilt = !row.iter().fold(true, |all, value| all & value.is_finite());
            if is_spoilt {
                row.fill(0.0);
            }
            let mut query = 0;
            for token in tile.tokens.clone() {
                let bias = match attention.biases(token)[position as usize] {
                    HIDDEN => f32::NEG_INFINITY,
                    _ if is_spoilt => f32::NAN,
                    bits => mask::bias(bits),
                };
                for _ in tile.heads.clone() {
                    biases[lane::<S>(query, CHUNK) + (key - plain) * lanes] = bias;
                    query += 1;
                }
            }
        }
        let chunk = Chunk {
            count: positions.len(),
            keys: key_rows,
            key_stride,
            values: if is_latent { key_rows } else { value_rows },
            value_stride,
        };
        let next = visible
            .positions
            .get((index + 1) * CHUNK..)
            .unwrap_or_default();
        let next = &next[..next.len().min(CHUNK)];
        let mut upcoming = [keys, values].map(|cache| {
            KvPrefetcher::new(cache, next, head..head + 1, cache.row_bytes() + CACHE_LINE)
        });
        for block in 0..padded / lanes {
            let run = match (count - block * lanes).div_ceil(S::LANES) {
                1 => weigh::<S, 1>,
                _ => weigh::<S, VECTORS>,
            };
            let rows = |rows: usize| block * lanes * rows..(block + 1) * lanes * rows;
            let block = QueryBlock {
                queries: &queries[rows(key_width)],
                results: &mut results[rows(value_width)],
                softmax: &mut softmax[rows(2)],
                biases: &biases[rows(CHUNK)][..(positions.len() - plain) * lanes],
            };
            run(attention, block, chunk, scores, &mut upcoming);
        }
    }

    for query in 0..count {
        for (to, from) in row
            .iter_mut()
            .zip(results[lane::<S>(query, value_width)..].chunks(lanes))
        {
            *to = from[0];
        }
        let ((token, head), softmax) = (token_and_head(query), &softmax[lane::<S>(query, 2)..]);
        emit(
            token,
            head,
            Partial {
                peak: softmax[0],
                total: softmax[lanes],
                values: row,
            },
        );
    }
}

/// Where a query's lane starts, in a buffer with this many rows for each block.
fn lane<S: Simd>(query: usize, rows: usize) -> usize {
    let lanes = VECTORS * S::LANES;
    query / lanes * lanes * rows + query % lanes
}

#[inline(always)]
fn load_row<S: Simd, const V: usize>(row: &[f32]) -> [Floats<S>; V] {
    each!(vector in V => Floats::load(&row[vector * S::LANES..]))
}

#[inline(always)]
fn faded<S: Simd, const V: usize>(row: &[f32], fades: [Floats<S>; V]) -> [Floats<S>; V] {
    let row = load_row::<S, V>(row);
    each!(vector in V => row[vector] * fades[vector])
}

#[inline(always)]
fn store_rows<S: Simd, const V: usize, const R: usize>(rows: [[Floats<S>; V]; R], to: &mut [f32]) {
    each!(row in R => each!(vector in V => {
        rows[row][vector].store(&mut to[(row * VECTORS + vector) * S::LANES..]);
    }));
}

/// Adds `scalars[term * strides.0 + row * strides.1] * vectors[term]` to each row of `sums`.
#[inline(always)]
fn product<S: Simd, const V: usize>(
    mut sums: [[Floats<S>; V]; ROWS],
    scalars: &[f32],
    (term_stride, row_stride): (usize, usize),
    vectors: &[f32],
) -> [[Floats<S>; V]; ROWS] {
    let terms = vectors.chunks_exact(VECTORS * S::LANES);
    assert!((terms.len() - 1) * term_stride + (ROWS - 1) * row_stride < scalars.len());
    for (term, vectors) in terms.enumerate() {
        let vectors = load_row::<S, V>(vectors);
        each!(row in ROWS => {
            let index = term * term_stride + row * row_stride;
            // SAFETY: the last was checked above.
            let scalar = Floats::all(unsafe { *scalars.get_unchecked(index) });
            each!(vector in V => sums[row][vector].add_product(scalar, vectors[vector]));
        });
    }
    sums
}

/// Adds a chunk of keys to a block's results.
fn weigh<S: Simd, const V: usize>(
    attention: &Attention,
    block: QueryBlock,
    chunk: Chunk,
    scores: &mut [f32],
    upcoming: &mut [KvPrefetcher; 2],
) {
    let lanes = VECTORS * S::LANES;
    let QueryBlock {
        queries,
        results,
        softmax,
        biases,
    } = block;
    let all_scores = &mut *scores;
    // Rows past the last key hold anything, and their scores are not used.
    compiled!(
        S,
        for (first, scores) in (0..chunk.count)
            .step_by(ROWS)
            .zip(all_scores.chunks_exact_mut(ROWS * lanes))
        {
            each!(cache in 2 => upcoming[cache].fetch::<S>());
            let keys = &chunk.keys[first * chunk.key_stride..];
            let sums = product(
                [[Floats::<S>::all(0.0); V]; ROWS],
                keys,
                (1, chunk.key_stride),
                queries,
            );
            store_rows(sums, scores);
        }
    );

    let scores = &mut scores[..chunk.count * lanes];
    let weights = &mut *scores;
    let fades = compiled!(S, {
        if attention.soft_cap.is_some() {
            for scores in weights.chunks_exact_mut(S::LANES) {
                attention.capped(Floats::<S>::load(scores)).store(scores);
            }
        }
        for (scores, biases) in weights
            .rchunks_exact_mut(S::LANES)
            .zip(biases.rchunks_exact(S::LANES))
        {
            softmax::biased(Floats::<S>::load(scores), Floats::load(biases)).store(scores);
        }
        let earlier = load_row::<S, V>(softmax);
        let mut peaks = earlier;
        for scores in weights.chunks_exact(lanes) {
            let scores = load_row::<S, V>(scores);
            each!(vector in V => peaks[vector] = peaks[vector].max(scores[vector]));
        }
        let fades = each!(vector in V => softmax::weight(earlier[vector], peaks[vector]));
        let mut totals = faded(&softmax[lanes..], fades);
        for scores in weights.chunks_exact_mut(lanes) {
            each!(vector in V => {
                let scores = &mut scores[vector * S::LANES..];
                let weight = softmax::weight(Floats::load(scores), peaks[vector]);
                weight.store(scores);
                totals[vector] = totals[vector] + weight;
            });
        }
        store_rows([peaks, totals], softmax);
        fades
    });

    compiled!(
        S,
        for (index, results) in results.chunks_exact_mut(ROWS * lanes).enumerate() {
            let earlier = each!(row in ROWS => faded(&results[row * lanes..], fades));
            let sums = product(
                earlier,
                &chunk.values[index * ROWS..],
                (chunk.value_stride, 1),
                scores,
            );
            store_rows(sums, results);
        }
    )
}
