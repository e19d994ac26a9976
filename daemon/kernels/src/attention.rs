//! Attention over a 16-bit cache, in AVX2.
//!
//! Heads that share keys share each load of them, only the keys that a token can see are read, and
//! sums are kept in 32 bits. ggml's does none of these for small batches.

use std::arch::x86_64::*;
use std::ops::Range;

use crate::activation::exp;
use crate::simd::sums;
use crate::team::{self, Shared, Tasks};
use crate::{Attention, Heads};

const LANES: usize = 8;
/// Keys that are weighed together. Their rows stay in the cache while a tile's tokens use them.
const CHUNK: usize = 64;
const TILE_TOKENS: usize = 8;
const MINUS_INFINITY: u16 = 0xfc00;

impl<T> Heads<'_, T> {
    fn at(&self, position: usize, head: usize) -> *const T {
        self.data
            .as_ptr()
            .wrapping_add(position * self.position_stride + head * self.head_stride)
    }
}

/// Where one query's softmax stands: its largest score, and its weights' sum relative to that.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

/// The keys that one token can see, with what the mask adds to each score.
#[derive(Default)]
struct Visible {
    keys: Vec<usize>,
    biases: Vec<f32>,
}

/// # Safety
/// The CPU has AVX2, FMA and F16C, and the attention is valid and has an output of this size.
pub(crate) unsafe fn run(attention: &Attention, threads: usize, output: &mut [f32]) {
    let (tokens, heads) = (attention.queries.positions, attention.queries.count);
    let tiles = tokens.div_ceil(TILE_TOKENS);
    // Few tokens are divided by heads too, in pairs or more so that keys are still shared.
    let group = heads / attention.keys.count;
    let cuts = if tiles >= 4 * threads { 1 } else { threads };
    let heads_per_task = heads
        .div_ceil(cuts)
        .next_multiple_of(if heads / cuts >= group { group } else { 2 });
    let cuts = heads.div_ceil(heads_per_task);
    let (tasks, output) = (Tasks::new(tiles * cuts), Shared(output.as_mut_ptr()));
    team::run(threads, |_| {
        let mut visible: [Visible; TILE_TOKENS] = Default::default();
        while let Some(task) = tasks.take() {
            // Late tokens see the most keys, so they go first.
            let (token, head) = (
                (tiles - 1 - task / cuts) * TILE_TOKENS,
                task % cuts * heads_per_task,
            );
            let (tokens, heads) = (
                token..tokens.min(token + TILE_TOKENS),
                head..heads.min(head + heads_per_task),
            );
            // SAFETY: the caller's promise, and these heads of these tokens are this task's alone.
            unsafe { tile(attention, tokens, heads, &mut visible, output) };
        }
    });
}

/// # Safety
/// As for [`run`], and no other thread has these heads of these tokens.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn tile(
    attention: &Attention,
    tokens: Range<usize>,
    heads: Range<usize>,
    visible: &mut [Visible],
    output: Shared<f32>,
) {
    let (width, group) = (
        attention.values.width,
        attention.queries.count / attention.keys.count,
    );
    let result =
        |token: usize, head: usize| output.at((token * attention.queries.count + head) * width);
    // A sink is a score with no value.
    let start = |head: usize| match attention.sinks {
        Some(sinks) => Softmax {
            peak: sinks[head],
            total: 1.0,
        },
        None => Softmax {
            peak: f32::MIN,
            total: 0.0,
        },
    };
    let mut softmax: Vec<Softmax> = tokens
        .clone()
        .flat_map(|_| heads.clone().map(start))
        .collect();

    let mut longest = 0;
    for (token, visible) in tokens.clone().zip(&mut *visible) {
        visible.keys.clear();
        visible.biases.clear();
        let mask = &attention.mask[token * attention.mask_stride..][..attention.keys.positions];
        for (key, &bias) in mask
            .iter()
            .enumerate()
            .filter(|(_, bias)| **bias != MINUS_INFINITY)
        {
            visible.keys.push(key);
            visible
                .biases
                .push(_mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bias.into()))));
        }
        longest = longest.max(visible.keys.len());
        // SAFETY: the caller's promise; a token's heads lie side by side.
        unsafe { result(token, heads.start).write_bytes(0, heads.len() * width) };
    }

    for first in (0..longest).step_by(CHUNK) {
        let mut head = heads.start;
        while head < heads.end {
            let sharing = (group - head % group).min(heads.end - head);
            let rows = 1 << sharing.min(4).ilog2();
            for ((token, visible), softmax) in tokens
                .clone()
                .zip(&*visible)
                .zip(softmax.chunks_mut(heads.len()))
            {
                let seen = first..visible.keys.len().min(first + CHUNK);
                if seen.is_empty() {
                    continue;
                }
                let chunk = Chunk {
                    attention,
                    token,
                    head,
                    keys: &visible.keys[seen.clone()],
                    biases: &visible.biases[seen],
                };
                let (softmax, result) = (&mut softmax[head - heads.start..], result(token, head));
                // SAFETY: the caller's promise; these heads exist and share their keys.
                unsafe {
                    match rows {
                        4 => chunk.attend::<4, 2>(softmax, result),
                        2 => chunk.attend::<2, 4>(softmax, result),
                        _ => chunk.attend::<1, 8>(softmax, result),
                    }
                }
            }
            head += rows;
        }
    }

    for ((token, head), softmax) in tokens
        .flat_map(|token| heads.clone().map(move |head| (token, head)))
        .zip(softmax)
    {
        let share = if softmax.total == 0.0 {
            0.0
        } else {
            1.0 / softmax.total
        };
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(result(token, head), width) }
            .iter_mut()
            .for_each(|value| *value *= share);
    }
}

/// Some keys, for one token's heads from `head` on.
struct Chunk<'a> {
    attention: &'a Attention<'a>,
    token: usize,
    head: usize,
    keys: &'a [usize],
    biases: &'a [f32],
}

/// # Safety
/// Eight values can be read there.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn widened(halves: *const u16) -> __m256 {
    // SAFETY: the caller's promise.
    _mm256_cvtph_ps(unsafe { _mm_loadu_si128(halves.cast()) })
}

/// Combines all values, lane by lane and then across the lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn fold(values: &[f32; CHUNK], combine: impl Fn(__m256, __m256) -> __m256) -> f32 {
    // SAFETY: each chunk holds a vector's values.
    let load =
        |index: usize| unsafe { _mm256_loadu_ps(values.as_chunks::<LANES>().0[index].as_ptr()) };
    let mut all = load(0);
    for index in 1..CHUNK / LANES {
        all = combine(all, load(index));
    }
    all = combine(all, _mm256_permute2f128_ps::<1>(all, all));
    all = combine(all, _mm256_permute_ps::<0x4e>(all));
    _mm256_cvtss_f32(combine(all, _mm256_permute_ps::<0xb1>(all)))
}

impl Chunk<'_> {
    fn shared_head(&self) -> usize {
        self.head / (self.attention.queries.count / self.attention.keys.count)
    }

    /// Adds these keys to the results of `ROWS` heads. `ROWS * SPAN` is 8, the sums kept in registers.
    ///
    /// # Safety
    /// As for [`tile`]. The heads exist and share their keys, and `results` are theirs.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn attend<const ROWS: usize, const SPAN: usize>(
        &self,
        softmax: &mut [Softmax],
        results: *mut f32,
    ) {
        // SAFETY: the caller's promise.
        let mut weights = unsafe { self.scores::<ROWS, SPAN>() };
        let mut fades = [0.0; ROWS];
        for ((weights, softmax), fade) in weights.iter_mut().zip(softmax).zip(&mut fades) {
            *fade = self.weigh(weights, softmax);
        }
        let (width, mut column) = (self.attention.values.width, 0);
        // SAFETY: the caller's promise; each span of columns lies within the width.
        unsafe {
            while column + SPAN * LANES <= width {
                self.mix::<ROWS, SPAN>(&weights, fades, results, column);
                column += SPAN * LANES;
            }
            for column in (column..width).step_by(LANES) {
                self.mix::<ROWS, 1>(&weights, fades, results, column);
            }
        }
    }

    /// # Safety
    /// As for [`Self::attend`].
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn scores<const ROWS: usize, const SPAN: usize>(&self) -> [[f32; CHUNK]; ROWS] {
        let Attention {
            queries,
            keys,
            values,
            ..
        } = self.attention;
        let (head, mut scores) = (self.shared_head(), [[0.0; CHUNK]; ROWS]);
        let queries: [_; ROWS] = std::array::from_fn(|row| queries.at(self.token, self.head + row));
        for first in (0..self.keys.len()).step_by(SPAN) {
            // Past the last key, it is repeated.
            let positions: [_; SPAN] =
                std::array::from_fn(|key| self.keys[(first + key).min(self.keys.len() - 1)]);
            let (rows, mut products) = (
                positions.map(|position| keys.at(position, head)),
                [_mm256_setzero_ps(); 8],
            );
            // SAFETY: the caller's promise; keys and queries have this width. A prefetch reads nothing.
            let products = unsafe {
                // One head's rows lie too far apart for the CPU to foresee.
                for position in positions {
                    for line in (0..values.width).step_by(32) {
                        _mm_prefetch::<_MM_HINT_T0>(
                            values.at(position, head).wrapping_add(line).cast(),
                        );
                    }
                    for line in (0..keys.width).step_by(32) {
                        _mm_prefetch::<_MM_HINT_T0>(
                            keys.at(position, head + 1).wrapping_add(line).cast(),
                        );
                    }
                }
                for column in (0..keys.width).step_by(LANES) {
                    for (key, row) in rows.iter().enumerate() {
                        let key_values = widened(row.add(column));
                        for (row, query) in queries.iter().enumerate() {
                            let sum = &mut products[row * SPAN + key];
                            *sum = _mm256_fmadd_ps(
                                key_values,
                                _mm256_loadu_ps(query.add(column)),
                                *sum,
                            );
                        }
                    }
                }
                sums(products)
            };
            for (scores, products) in scores.iter_mut().zip(products.chunks(SPAN)) {
                scores[first..first + SPAN].copy_from_slice(products);
            }
        }
        scores
    }

    /// Turns one head's scores into weights. Returns the factor by which earlier results fade.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn weigh(&self, scores: &mut [f32; CHUNK], softmax: &mut Softmax) -> f32 {
        let (count, scale) = (self.keys.len(), self.attention.scale);
        scores
            .iter_mut()
            .zip(self.biases)
            .for_each(|(score, bias)| *score = score.mul_add(scale, *bias));
        scores[count..].fill(f32::MIN);
        let peak = fold(scores, |a, b| _mm256_max_ps(a, b)).max(softmax.peak);
        // Weights below this count for nothing, and denormal ones would be slow.
        let weight = |score: f32| exp(score - peak) * f32::from(u8::from(score - peak >= -60.0));
        scores.iter_mut().for_each(|score| *score = weight(*score));
        let fade = weight(softmax.peak);
        *softmax = Softmax {
            peak,
            total: softmax.total * fade + fold(scores, |a, b| _mm256_add_ps(a, b)),
        };
        fade
    }

    /// Adds the weighted values to `SPAN` vectors of each head's result.
    ///
    /// # Safety
    /// As for [`Self::attend`], and the columns exist.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn mix<const ROWS: usize, const SPAN: usize>(
        &self,
        weights: &[[f32; CHUNK]; ROWS],
        fades: [f32; ROWS],
        results: *mut f32,
        column: usize,
    ) {
        let (values, head) = (&self.attention.values, self.shared_head());
        let place = |row: usize, vector: usize| {
            results.wrapping_add(row * values.width + column + vector * LANES)
        };
        let mut mixed = [[_mm256_setzero_ps(); SPAN]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            for (index, &position) in self.keys.iter().enumerate().take(CHUNK) {
                for vector in 0..SPAN {
                    let value = widened(values.at(position, head).add(column + vector * LANES));
                    for (mixed, weights) in mixed.iter_mut().zip(weights) {
                        mixed[vector] =
                            _mm256_fmadd_ps(value, _mm256_set1_ps(weights[index]), mixed[vector]);
                    }
                }
            }
            for (row, mixed) in mixed.into_iter().enumerate() {
                for (vector, mixed) in mixed.into_iter().enumerate() {
                    let earlier = _mm256_loadu_ps(place(row, vector));
                    _mm256_storeu_ps(
                        place(row, vector),
                        _mm256_fmadd_ps(earlier, _mm256_set1_ps(fades[row]), mixed),
                    );
                }
            }
        }
    }
}
