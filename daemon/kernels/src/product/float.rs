//! The product for unquantised weights, with which attention also scores its keys.

use super::{LEAD, Multiply, Prefetcher, Products, Weights};
use crate::formats::Float;
use crate::rows::Form;
use crate::simd::{Floats, MOST_LANES, Simd, compiled, each};

/// Rows whose lanes are added up together.
pub(crate) const ROWS: usize = 4;
/// With [`ROWS`], as many as the registers have sums for.
pub(crate) const TOKENS: usize = 2;

pub(crate) fn of<S: Simd, F: Float>() -> (Multiply, Form) {
    (multiply::<S, F>, Form::Floats)
}

/// Each token's products with the rows. For each vector of columns, a prefetcher fetches and
/// then moves on by the stride that it comes with.
///
/// # Safety
/// The rows have these columns. So have the tokens, with zeros up to a whole vector.
#[inline(always)]
pub(crate) unsafe fn dots<S: Simd, F: Float, const T: usize>(
    rows: [*const u8; ROWS],
    tokens: [*const f32; T],
    columns: usize,
    mut prefetch: Option<(Prefetcher, usize)>,
) -> [[f32; ROWS]; T] {
    let mut sums = [[Floats::<S>::all(0.0); ROWS]; T];
    let whole = columns / S::LANES * S::LANES;
    // SAFETY: the caller's promise. The last columns are read from a copy that has room.
    unsafe {
        for vector in 0..columns / S::LANES {
            if let Some((ahead, stride)) = &mut prefetch {
                { *ahead }.fetch::<S>(ROWS * S::LANES * F::BLOCK.1);
                ahead.0 = ahead.0.wrapping_add(*stride);
            }
            let column = vector * S::LANES;
            accumulate::<S, F, T>(rows, column, tokens, column, &mut sums);
        }
        if whole < columns {
            let mut rests = [[0f32; MOST_LANES]; ROWS];
            let rests = each!(row in ROWS => {
                let rest = rests[row].as_mut_ptr().cast::<u8>();
                let [start, end] = [whole, columns].map(|column| column * F::BLOCK.1);
                rest.copy_from_nonoverlapping(rows[row].add(start), end - start);
                rest.cast_const()
            });
            accumulate::<S, F, T>(rests, 0, tokens, whole, &mut sums);
        }
    }
    each!(token in T => Floats::sums(sums[token]))
}

/// # Safety
/// The rows have a vector at `row_column`, and the tokens at `column`.
#[inline(always)]
unsafe fn accumulate<S: Simd, F: Float, const T: usize>(
    rows: [*const u8; ROWS],
    row_column: usize,
    tokens: [*const f32; T],
    column: usize,
    sums: &mut [[Floats<S>; ROWS]; T],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let inputs = each!(token in T => Floats::<S>(S::load(tokens[token].add(column))));
        each!(row in ROWS => {
            let weights = F::load::<S>(rows[row], row_column);
            each!(token in T => sums[token][row].add_product(weights, inputs[token]));
        });
    }
}

/// # Safety
/// The rule of [`Multiply`].
unsafe fn multiply<S: Simd, F: Float>(
    strips: &[Weights],
    tokens: &[*const u8],
    products: &mut [Products],
) {
    let passes = tokens.len().div_ceil(TOKENS);
    for (&weights, products) in strips.iter().zip(products.chunks_mut(tokens.len())) {
        for (pass, (tokens, products)) in tokens
            .chunks(TOKENS)
            .zip(products.chunks_mut(TOKENS))
            .enumerate()
        {
            let run = if tokens.len() == 1 {
                run::<S, F, 1>
            } else {
                run::<S, F, TOKENS>
            };
            // SAFETY: the caller's promise.
            unsafe { run(weights, tokens, products, pass, passes) };
        }
    }
}

/// # Safety
/// The rule of [`Multiply`].
unsafe fn run<S: Simd, F: Float, const T: usize>(
    weights: Weights,
    tokens: &[*const u8],
    products: &mut [Products],
    pass: usize,
    passes: usize,
) {
    let (row_bytes, length) = (weights.columns * F::BLOCK.1, weights.bytes.len());
    let tokens = each!(token in T => tokens[token].cast());
    // One pass reads just ahead of itself. Several each prefetch some of the next weights.
    let lead = if passes == 1 {
        LEAD.next_multiple_of(ROWS * row_bytes)
    } else {
        length
    };
    let stride = (ROWS * S::LANES * F::BLOCK.1).div_ceil(passes);
    compiled!(
        S,
        for (index, rows) in weights.bytes.chunks(ROWS * row_bytes).enumerate() {
            let ahead = weights.ahead(lead + (pass * length + index * ROWS * row_bytes) / passes);
            let rows = each!(row in ROWS => rows[row * row_bytes..][..row_bytes].as_ptr());
            // SAFETY: the caller's promise; the form fills its last group with zeros.
            let dots =
                unsafe { dots::<S, F, T>(rows, tokens, weights.columns, Some((ahead, stride))) };
            each!(token in T => products[token].0.as_chunks_mut().0[index] = dots[token]);
        }
    )
}
