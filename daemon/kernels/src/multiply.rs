//! Rows of weights times rows of activations, for any format and instruction set.
//!
//! A block of weights is unpacked into registers and used for every token, so nothing is repacked
//! in memory. Each product's sums are made in the same order for one token as for many.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::mem::MaybeUninit;

use crate::Format;
use crate::formats::{self, Unpack, Unpacked};
use crate::fused::{Multiply, TILE_TOKENS};
use crate::quantized::{BLOCK, Block, GROUP};
use crate::simd::{Avx2, Avx512, Rows, Simd, Values};

/// Rows whose lanes are added up together.
const TILE_ROWS: usize = 8;
/// How far ahead weights are asked for. The CPU's own prefetcher stops at each page's end.
const AHEAD: usize = 4096;
const CACHE_LINE: usize = 64;
const LARGEST_BLOCK: usize = Format::Q8_0.row_bytes(BLOCK);

macro_rules! entry {
    ($name:ident, $simd:ty, $features:literal) => {
        pub(crate) fn $name(format: Format) -> Multiply {
            #[target_feature(enable = $features)]
            unsafe fn with<F: Unpack>(
                weights: &[u8],
                row_bytes: usize,
                tokens: &[*const Block],
                products: &mut [[f32; GROUP]],
            ) {
                // SAFETY: the rule of `Multiply`.
                unsafe { multiply::<$simd, F>(weights, row_bytes, tokens, products) }
            }
            match format {
                Format::Q4K => with::<formats::Q4K>,
                Format::Q5K => with::<formats::Q5K>,
                Format::Q6K => with::<formats::Q6K>,
                Format::Q8_0 => with::<formats::Q8_0>,
                Format::Mxfp4 => with::<formats::Mxfp4>,
            }
        }
    };
}

entry!(avx2, Avx2, "avx2,fma,f16c");
entry!(
    avx512,
    Avx512,
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vnni"
);

/// The whole-number products of a block of weights and one of activations, laid out as the
/// block's factors are.
///
/// # Safety
/// The CPU has the instructions.
#[inline(always)]
unsafe fn dot<S: Simd, F: Unpack>(weights: &Unpacked<S>, block: &Block) -> [S::Ints; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        if F::FORMAT.scales_half_groups() {
            [
                S::dot(F::VALUES, &weights.values[0], &block.values[0]),
                S::dot(F::VALUES, &weights.values[1], &block.values[1]),
            ]
        } else {
            [S::dot_groups(F::VALUES, &weights.values, &block.values); 2]
        }
    }
}

/// `sum` plus what [`dot`] gave, scaled, lane by lane.
///
/// # Safety
/// The CPU has the instructions.
#[inline(always)]
unsafe fn accumulate<S: Simd, F: Unpack>(
    mut sum: S::Floats,
    products: [S::Ints; 2],
    weights: &Unpacked<S>,
    block: &Block,
) -> S::Floats {
    let sets = if F::FORMAT.scales_half_groups() { 2 } else { 1 };
    // SAFETY: the caller's promise.
    unsafe {
        for (set, factors) in block.factors.iter().enumerate().take(sets) {
            if F::VALUES != Values::Signed || S::SIGNED_OFFSET != 0.0 {
                sum = S::subtract_product(sum, weights.offsets[set], S::float_lanes(&factors.sums));
            }
            sum = S::add_product(
                sum,
                S::to_floats(products[set]),
                S::multiply(weights.scales[set], S::float_lanes(&factors.scales)),
            );
        }
    }
    sum
}

/// Adds one block's products to each token's sum.
///
/// One token's operations form a chain too long for the CPU to overlap with the next's by itself,
/// so each round forms this token's products before it scales the previous one's.
///
/// # Safety
/// The CPU has the instructions, and there are as many live blocks and sums, at least one.
#[inline(always)]
unsafe fn sweep<S: Simd, F: Unpack>(
    weights: &Unpacked<S>,
    blocks: &[*const Block],
    sums: *mut S::Floats,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut previous = &**blocks.get_unchecked(0);
        let (mut products, mut sum) = (dot::<S, F>(weights, previous), sums);
        for &block in blocks.get_unchecked(1..) {
            let next = dot::<S, F>(weights, &*block);
            *sum = accumulate::<S, F>(*sum, products, weights, previous);
            (previous, sum, products) = (&*block, sum.add(1), next);
        }
        *sum = accumulate::<S, F>(*sum, products, weights, previous);
    }
}

/// Up to [`GROUP`] rows, read one block at a time.
struct Reader<'w> {
    weights: &'w [u8],
    row_bytes: usize,
    last_row: usize,
    /// Moves through memory in order, in whatever order the blocks are used.
    ahead: *const u8,
    /// For a short block that no further row follows.
    padded: &'w mut [[u8; LARGEST_BLOCK]; 2],
}

impl Reader<'_> {
    /// A row past the last repeats it.
    #[inline(always)]
    fn rows(&self, first: usize) -> Rows {
        Rows([first, first + 1].map(|row| {
            self.weights
                .as_ptr()
                .wrapping_add(row.min(self.last_row) * self.row_bytes)
        }))
    }

    /// # Safety
    /// The CPU has the instructions, and the block starts within the rows.
    #[inline(always)]
    unsafe fn unpack<S: Simd, F: Unpack>(&mut self, rows: Rows, block: usize) -> Unpacked<S> {
        let bytes = F::FORMAT.row_bytes(BLOCK);
        let (mut rows, left) = (rows.skip(block * bytes), self.row_bytes - block * bytes);
        // SAFETY: the caller's promise. A prefetch may name any address, and nothing is read past
        // the last row.
        unsafe {
            for line in 0..(S::ROWS * bytes).div_ceil(CACHE_LINE) {
                _mm_prefetch::<_MM_HINT_T0>(self.ahead.wrapping_add(line * CACHE_LINE).cast());
            }
            // A short block runs on into the next row, whose weights meet activations of zero.
            let end = self.weights.as_ptr_range().end;
            if F::FORMAT.block().0 < BLOCK && rows.0[S::ROWS - 1].wrapping_add(bytes) > end {
                for (row, padded) in rows.0.iter_mut().zip(&mut *self.padded).take(S::ROWS) {
                    padded
                        .as_mut_ptr()
                        .copy_from_nonoverlapping(*row, left.min(bytes));
                    *row = padded.as_ptr();
                }
            }
            self.ahead = self.ahead.wrapping_add(
                S::ROWS
                    * if F::FORMAT.block().0 < BLOCK {
                        left.min(bytes)
                    } else {
                        bytes
                    },
            );
            F::unpack::<S>(rows)
        }
    }
}

/// # Safety
/// The rule of [`Multiply`].
#[inline(always)]
unsafe fn multiply<S: Simd, F: Unpack>(
    weights: &[u8],
    row_bytes: usize,
    tokens: &[*const Block],
    products: &mut [[f32; GROUP]],
) {
    let (rows, blocks) = (
        weights.len() / row_bytes,
        row_bytes.div_ceil(F::FORMAT.row_bytes(BLOCK)),
    );
    assert!((1..=GROUP).contains(&rows) && (1..=TILE_TOKENS).contains(&tokens.len()));
    // Several tokens take a tile's blocks column by column, so the whole next tile is fetched.
    let ahead = weights.as_ptr().wrapping_add(if tokens.len() == 1 {
        AHEAD
    } else {
        TILE_ROWS * row_bytes
    });
    let mut reader = Reader {
        weights,
        row_bytes,
        last_row: rows - 1,
        ahead,
        padded: &mut [[0; LARGEST_BLOCK]; 2],
    };
    // By vector of rows, then by token.
    let mut sums = MaybeUninit::<[[S::Floats; TILE_TOKENS]; TILE_ROWS]>::uninit();
    let sums = sums.as_mut_ptr().cast::<S::Floats>();
    let mut column = [std::ptr::null(); TILE_TOKENS];

    for first in (0..rows).step_by(TILE_ROWS) {
        // SAFETY: the caller's promise. A sum is written, for each vector of rows and each token,
        // before it is read.
        unsafe {
            let zero = S::float_lanes(&[0.0; 8]);
            if let [token] = *tokens {
                for vector in 0..TILE_ROWS / S::ROWS {
                    let (rows, mut sum) = (reader.rows(first + vector * S::ROWS), zero);
                    for block in 0..blocks {
                        let (weights, block) =
                            (reader.unpack::<S, F>(rows, block), &*token.add(block));
                        sum =
                            accumulate::<S, F>(sum, dot::<S, F>(&weights, block), &weights, block);
                    }
                    *sums.add(vector * TILE_TOKENS) = sum;
                }
            } else {
                for vector in 0..TILE_ROWS / S::ROWS {
                    (0..tokens.len())
                        .for_each(|token| *sums.add(vector * TILE_TOKENS + token) = zero);
                }
                for block in 0..blocks {
                    column
                        .iter_mut()
                        .zip(tokens)
                        .for_each(|(at, token)| *at = token.add(block));
                    for vector in 0..TILE_ROWS / S::ROWS {
                        let weights =
                            reader.unpack::<S, F>(reader.rows(first + vector * S::ROWS), block);
                        sweep::<S, F>(
                            &weights,
                            &column[..tokens.len()],
                            sums.add(vector * TILE_TOKENS),
                        );
                    }
                }
            }
            for (index, products) in products.iter_mut().enumerate().take(tokens.len()) {
                products[first..first + TILE_ROWS]
                    .copy_from_slice(&S::row_sums(sums.add(index), TILE_TOKENS));
            }
        }
    }
}
