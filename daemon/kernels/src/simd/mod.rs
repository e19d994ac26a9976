//! The vector operations that the kernels are written in.
//!
//! A vector has eight 32-bit lanes for each row of weights that it holds: one row under AVX2, two
//! under AVX-512. No operation mixes rows, so each format is written once for both.

mod avx2;
mod avx512;

pub(crate) use avx2::{Avx2, sums};
pub(crate) use avx512::Avx512;

/// The same place in two rows of weights. A vector of one row reads only the first.
#[derive(Clone, Copy)]
pub(crate) struct Rows(pub [*const u8; 2]);

impl Rows {
    #[inline(always)]
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self([self.0[0].wrapping_add(bytes), self.0[1].wrapping_add(bytes)])
    }
}

/// The range of a format's unpacked values, which decides how long their products fit 16 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Values {
    Under16,
    Under32,
    Under64,
    /// Any `i8`.
    Signed,
}

/// Four vectors of activations: one set of a block.
pub(crate) type Set = [[[i8; 4]; 8]; 4];

/// Every function needs a CPU with the implementation's instructions, and loads need readable bytes.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait Simd {
    const ROWS: usize;
    /// What is added to [`Values::Signed`] before they are multiplied.
    const SIGNED_OFFSET: f32;
    type Ints: Copy;
    type Floats: Copy;

    /// 32 bytes of each row.
    unsafe fn load(rows: Rows) -> Self::Ints;
    /// 16 bytes of each row, in both of its halves.
    unsafe fn load_twice(rows: Rows) -> Self::Ints;
    /// Eight lanes for each row, made from its bytes.
    unsafe fn gather(rows: Rows, lanes: impl Fn(*const u8) -> [i32; 8]) -> Self::Ints;
    /// Eight 16-bit floats for each row, taken from its bytes.
    unsafe fn gather_halves(rows: Rows, halves: impl Fn(*const u8) -> [u16; 8]) -> Self::Floats;
    /// Each row's two 16-bit floats, each in all of its lanes.
    unsafe fn load_half_pair(rows: Rows) -> [Self::Floats; 2];
    /// The same lanes for every row.
    unsafe fn lanes(lanes: [u32; 8]) -> Self::Ints;
    unsafe fn float_lanes(lanes: &[f32; 8]) -> Self::Floats;

    unsafe fn and(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn or(a: Self::Ints, b: Self::Ints) -> Self::Ints;
    unsafe fn shift_left(a: Self::Ints, by: Self::Ints) -> Self::Ints;
    unsafe fn shift_right(a: Self::Ints, by: Self::Ints) -> Self::Ints;
    unsafe fn shift_right_signed(a: Self::Ints, by: Self::Ints) -> Self::Ints;
    /// Looks bytes up within each half of a row; an index with its top bit set gives 0.
    unsafe fn pick_bytes(table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// Unsigned bytes times signed ones, with neighbours added into 16 bits.
    unsafe fn multiply_bytes(unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints;
    /// Within each half of a row, lane `l` of vector `v` swaps with lane `v` of vector `l`.
    unsafe fn transpose(vectors: [Self::Ints; 4]) -> [Self::Ints; 4];

    /// For each lane, the sum of one set's products.
    unsafe fn dot(values: Values, weights: &[Self::Ints; 4], set: &Set) -> Self::Ints;
    /// For each group, the sum of its products: the first set's groups, then the second's.
    unsafe fn dot_groups(
        values: Values,
        weights: &[[Self::Ints; 4]; 2],
        sets: &[Set; 2],
    ) -> Self::Ints;

    unsafe fn to_floats(a: Self::Ints) -> Self::Floats;
    unsafe fn bits_as_floats(a: Self::Ints) -> Self::Floats;
    unsafe fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `sum + a * b`
    unsafe fn add_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `sum - a * b`
    unsafe fn subtract_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats)
    -> Self::Floats;
    /// Adds up the lanes of each of eight rows, whose vectors lie `stride` apart.
    unsafe fn row_sums(vectors: *const Self::Floats, stride: usize) -> [f32; 8];
}

/// Defines trait functions that are each one expression of intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the caller vouches for the instructions, and for the bytes that are read.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
