//! The product for quantised weights, of any type.
//!
//! A vector holds four weights of each of several rows, and meets the same four activations in
//! every lane, so no sum ever crosses lanes. For a token or two, weights go from the file's bytes
//! straight into the product. For more, they are unpacked once into a tile in the L1 cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{LEAD, Multiply, Prefetcher, Products, Weights};
use crate::formats::{Block, Group, Unpack, Values};
use crate::rows::{Form, GROUP, Quantized};
use crate::simd::{CACHE_LINE, Floats, Simd, Words, compiled, each};

/// A tile is this many vectors of rows,
const VECTORS: usize = 2;
/// and this many groups long.
const TILE_GROUPS: usize = 16;

pub(crate) fn of<S: Simd, F: Unpack>() -> (Multiply, Form) {
    (multiply::<S, F>, form::<S, F::Values>())
}

const fn form<S: Simd, V: Values>() -> Form {
    if V::BITS == 8 && !S::SUMS_WHOLE_LANES {
        Form::Nibbles
    } else {
        Form::Bytes
    }
}

/// The whole-number products of one group, for each of its scales.
type Dots<S, const R: usize, const T: usize> = [[[Words<S>; R]; T]; 2];

/// Multiplies one group of `R` vectors of rows by that group of `T` tokens.
///
/// # Safety
/// The groups are in the form for these values.
#[inline(always)]
unsafe fn dots<S: Simd, V: Values, const R: usize, const T: usize>(
    weights: &[Group<S>; R],
    groups: [*const Quantized<0>; T],
) -> Dots<S, R, T> {
    let planes = if form::<S, V>() == Form::Nibbles {
        2
    } else {
        1
    };
    // The vectors under one scale, and how many of them add up within 16 bits.
    let span = 8 / V::SCALES;
    let run = if S::SUMS_WHOLE_LANES || planes == 2 {
        span
    } else {
        span.min(128 >> V::BITS)
    };
    let zero = Words::<S>::all(0);
    each!(half in 2 => {
        let (mut whole, mut partial) = ([[zero; R]; T], [[zero; R]; T]);
        each!(plane in 2 => each!(word in 8 => {
            if half >= V::SCALES || plane >= planes || word >= span {
                return;
            }
            let (vector, shift) = (half * span + word, 4 * (planes - 1 - plane) as u32);
            each!(token in T => {
                let (whole, partial) = (&mut whole[token], &mut partial[token]);
                // SAFETY: the caller's promise; the planes follow the head.
                let four = unsafe { *groups[token].add(1).cast::<u32>().add(8 * plane + vector) };
                let sums = each!(rows in R => {
                    S::add_products(partial[rows].0, weights[rows].values[vector].0, S::word(four))
                });
                each!(rows in R => {
                    partial[rows] = Words(S::settle(sums[rows]));
                    if word % run == run - 1 {
                        whole[rows] = whole[rows] + Words(S::whole_sums(partial[rows].0, shift));
                        partial[rows] = zero;
                    }
                });
            });
        }));
        whole
    })
}

/// Adds the scaled products of one group to the sums.
///
/// # Safety
/// Each token has a group at this offset, in the form for these values.
#[inline(always)]
unsafe fn accumulate<S: Simd, V: Values, const R: usize, const T: usize>(
    weights: &[Group<S>; R],
    tokens: [*const u8; T],
    offset: usize,
    sums: &mut [[Floats<S>; R]; T],
) {
    let groups = each!(token in T => tokens[token].wrapping_add(offset).cast());
    // SAFETY: the caller's promise. Every form starts with this head.
    let (dots, groups) = unsafe {
        (
            dots::<S, V, R, T>(weights, groups),
            each!(token in T => &*groups[token]),
        )
    };
    each!(token in T => each!(rows in R => {
        let (group, factors) = (groups[token], &weights[rows].factors);
        let dots = each!(half in 2 => dots[half][token][rows].floats());
        let mut sum = sums[token][rows];
        // The offsets go first, so that little is left to do once the products are there.
        each!(half in 2 => if half < V::SCALES {
            let inputs = Floats::all(group.sums[V::SCALES - 1 + half]);
            sum = factors[half].offset.mul_add(inputs, sum);
        });
        sums[token][rows] = if V::SCALES == 1 {
            dots[0].mul_add(factors[0].scale * group.scale, sum)
        } else {
            let both = dots[1].mul_add(factors[1].scale, dots[0] * factors[0].scale);
            both.mul_add(Floats::all(group.scale), sum)
        };
    }));
}

/// # Safety
/// The rule of [`Multiply`].
unsafe fn multiply<S: Simd, F: Unpack>(
    strips: &[Weights],
    tokens: &[*const u8],
    products: &mut [Products],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match *tokens {
            [a] => directly::<S, F, 1>(strips, [a], products),
            [a, b] => directly::<S, F, 2>(strips, [a, b], products),
            _ => (strips.iter().zip(products.chunks_mut(tokens.len())))
                .for_each(|(&weights, products)| by_tiles::<S, F>(weights, tokens, products)),
        }
    }
}

/// Unpacks these blocks of the first `LANES` rows.
#[expect(
    clippy::redundant_closure,
    reason = "a call through `&mut give` may not be inlined"
)]
#[inline(always)]
fn unpack<S: Simd, F: Unpack>(
    rows: &[u8],
    row_bytes: usize,
    blocks: Range<usize>,
    mut give: impl FnMut(Group<S>),
) {
    assert!(S::LANES * row_bytes <= rows.len() && blocks.end * F::BLOCK.1 <= row_bytes);
    for block in blocks {
        // SAFETY: the block lies within each row, as was just checked.
        let block =
            unsafe { Block::new(rows.as_ptr().add(block * F::BLOCK.1), row_bytes, F::BLOCK.1) };
        F::unpack::<S>(
            block,
            #[inline(always)]
            |group| give(group),
        );
    }
}

/// # Safety
/// The rule of [`Multiply`].
unsafe fn directly<S: Simd, F: Unpack, const T: usize>(
    strips: &[Weights],
    tokens: [*const u8; T],
    products: &mut [Products],
) {
    let blocks = strips[0].columns / F::BLOCK.0;
    let (row_bytes, vector_bytes) = (blocks * F::BLOCK.1, S::LANES * blocks * F::BLOCK.1);
    let lead = LEAD.next_multiple_of(vector_bytes);
    // The strips take turns by the vector. Each turn prefetches half a later vector of both, or for
    // both halves of a lone strip's.
    compiled!(
        S,
        for turn in 0..2 * GROUP / S::LANES {
            let (vector, strip) = (turn / 2, turn % 2);
            let start = vector * vector_bytes;
            let Some(weights) = strips
                .get(strip)
                .filter(|weights| start < weights.bytes.len())
            else {
                continue;
            };
            let mut ahead = each!(cursor in 2 => match strips {
                [_, _] => strips[cursor].ahead(start + lead + strip * vector_bytes / 2),
                _ => weights.ahead(start + lead + cursor * vector_bytes / 2),
            });
            let (mut sums, mut offset) = ([[Floats::<S>::all(0.0)]; T], 0);
            unpack::<S, F>(
                &weights.bytes[start..],
                row_bytes,
                0..blocks,
                #[inline(always)]
                |group| {
                    // A little at a time, since a burst would wait for the lines before it.
                    let bytes = S::LANES / 2 * F::BLOCK.1 * GROUP / F::BLOCK.0;
                    each!(cursor in 2 => ahead[cursor].fetch::<S>(bytes));
                    // SAFETY: the tokens have a group for each of the rows' groups.
                    unsafe {
                        accumulate::<S, F::Values, 1, T>(&[group], tokens, offset, &mut sums)
                    };
                    offset += form::<S, F::Values>().group_bytes();
                },
            );
            let products = &mut products[strip * T..];
            each!(token in T => sums[token][0].store(&mut products[token].0[vector * S::LANES..]));
        }
    )
}

type Tile<S> = [[Group<S>; VECTORS]];

/// # Safety
/// The rule of [`Multiply`].
unsafe fn by_tiles<S: Simd, F: Unpack>(
    weights: Weights,
    tokens: &[*const u8],
    products: &mut [Products],
) {
    let (groups_per_block, blocks) = (F::BLOCK.0 / GROUP, weights.columns / F::BLOCK.0);
    let (row_bytes, vector_bytes) = (blocks * F::BLOCK.1, S::LANES * blocks * F::BLOCK.1);
    let mut tile = MaybeUninit::<[[Group<S>; VECTORS]; TILE_GROUPS]>::uninit();
    let tile = tile.as_mut_ptr().cast::<[Group<S>; VECTORS]>();

    for (index, rows) in weights.bytes.chunks(VECTORS * vector_bytes).enumerate() {
        let mut ahead = weights.ahead((index + 1) * VECTORS * vector_bytes);
        for first in (0..blocks).step_by(TILE_GROUPS / groups_per_block) {
            let count = (TILE_GROUPS / groups_per_block).min(blocks - first);
            for vector in 0..VECTORS {
                // A tile that the rows do not fill repeats the last of them.
                let rows = &rows[(vector * vector_bytes).min(rows.len() - vector_bytes)..];
                let mut to = tile.cast::<Group<S>>().wrapping_add(vector);
                compiled!(
                    S,
                    unpack::<S, F>(
                        rows,
                        row_bytes,
                        first..first + count,
                        #[inline(always)]
                        |group| {
                            // SAFETY: the tile has room for these blocks' groups.
                            unsafe {
                                each!(index in 8 => (*to).values[index] = group.values[index]);
                                each!(half in 2 => (*to).factors[half] = group.factors[half]);
                                to = to.add(VECTORS);
                            }
                        }
                    )
                );
            }
            let cursor = TileCursor {
                first_group: first * groups_per_block,
                first_row: index * VECTORS * S::LANES,
                ahead,
                ahead_bytes: VECTORS * S::LANES * count * F::BLOCK.1,
            };
            ahead.0 = ahead.0.wrapping_add(cursor.ahead_bytes);
            // SAFETY: the caller's promise, and these groups were just written.
            unsafe {
                let tile = std::slice::from_raw_parts(tile, count * groups_per_block);
                sweep::<S, F::Values>(tile, cursor, tokens, products);
            }
        }
    }
}

/// Where a tile lies in the product, and the weights to prefetch while it is used.
#[derive(Clone, Copy)]
struct TileCursor {
    first_group: usize,
    first_row: usize,
    ahead: Prefetcher,
    ahead_bytes: usize,
}

/// Adds a tile's products to those of the groups before it.
///
/// # Safety
/// Each token has the tile's groups, in the form for these values.
#[inline(never)]
unsafe fn sweep<S: Simd, V: Values>(
    tile: &Tile<S>,
    mut cursor: TileCursor,
    mut tokens: &[*const u8],
    mut products: &mut [Products],
) {
    let most = tokens_at_once::<S, V>();
    cursor.ahead_bytes = cursor
        .ahead_bytes
        .div_ceil(tokens.len().div_ceil(most) * tile.len());
    while !tokens.is_empty() {
        // Two runs of two are quicker than three and one.
        let count = if tokens.len() == most + 1 {
            most - 1
        } else {
            most.min(tokens.len())
        };
        let run = match count {
            1 => run::<S, V, 1>,
            2 => run::<S, V, 2>,
            3 => run::<S, V, 3>,
            _ => run::<S, V, 4>,
        };
        // SAFETY: the caller's promise.
        unsafe { run(tile, &mut cursor, tokens, products) };
        (tokens, products) = (&tokens[count..], &mut products[count..]);
    }
}

/// As many as the registers have sums for.
const fn tokens_at_once<S: Simd, V: Values>() -> usize {
    if S::SUMS_WHOLE_LANES || (V::BITS <= 4 && V::SCALES == 1) {
        4
    } else {
        3
    }
}

/// # Safety
/// As for [`sweep`].
unsafe fn run<S: Simd, V: Values, const T: usize>(
    tile: &Tile<S>,
    cursor: &mut TileCursor,
    tokens: &[*const u8],
    products: &mut [Products],
) {
    compiled!(S, {
        let TileCursor {
            first_group,
            first_row,
            mut ahead,
            ahead_bytes,
        } = *cursor;
        let (tokens, products) = (each!(token in T => tokens[token]), &mut products[..T]);
        let mut sums = each!(token in T => each!(rows in VECTORS => match first_group {
            0 => Floats::<S>::all(0.0),
            _ => Floats::load(&products[token].0[first_row + rows * S::LANES..]),
        }));
        for (group, weights) in (first_group..).zip(tile) {
            if ahead_bytes <= CACHE_LINE {
                S::prefetch(ahead.0);
                ahead.0 = ahead.0.wrapping_add(ahead_bytes);
            } else {
                ahead.fetch::<S>(ahead_bytes);
            }
            let offset = group * form::<S, V>().group_bytes();
            // SAFETY: the caller's promise.
            unsafe { accumulate::<S, V, VECTORS, T>(weights, tokens, offset, &mut sums) };
        }
        each!(token in T => each!(rows in VECTORS => {
            sums[token][rows].store(&mut products[token].0[first_row + rows * S::LANES..]);
        }));
        cursor.ahead = ahead;
    })
}
