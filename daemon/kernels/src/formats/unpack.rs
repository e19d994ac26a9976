//! What a quantised type reads, and what it gives.

use std::marker::PhantomData;

use super::BlockSize;
use crate::simd::{Floats, Simd, Words, each};

pub(crate) trait Unpack: BlockSize {
    type Values: Values;

    /// Gives the block's groups of 32 weights, in order.
    fn unpack<S: Simd>(block: Block<S>, give: impl FnMut(Group<S>));
}

/// What a product must know of a type's groups. Types that agree in it share their product's code.
pub(crate) trait Values {
    /// Values are under two to this power, which decides how long their products' sums fit 16 bits.
    const BITS: usize;
    /// How many scales a group has: one, or one for each half.
    const SCALES: usize;
}

pub(crate) struct Bits<const BITS: usize, const SCALES: usize = 1>;

impl<const BITS: usize, const SCALES: usize> Values for Bits<BITS, SCALES> {
    const BITS: usize = BITS;
    const SCALES: usize = SCALES;
}

/// 32 weights of each row. A weight is `scale * value + offset`.
#[derive(Clone, Copy)]
pub(crate) struct Group<S: Simd> {
    /// Four unsigned bytes in each word.
    pub values: [Words<S>; 8],
    /// For each half.
    pub factors: [Factors<S>; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct Factors<S: Simd> {
    pub scale: Floats<S>,
    pub offset: Floats<S>,
}

impl<S: Simd> Factors<S> {
    /// For weights that are `scale * (value - zero)`.
    #[inline(always)]
    pub(super) fn around(zero: f32, scale: Floats<S>) -> Self {
        let offset = scale * -zero;
        Self { scale, offset }
    }
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub(super) fn new(values: [Words<S>; 8], factors: Factors<S>) -> Self {
        let factors = [factors; 2];
        Self { values, factors }
    }
}

/// One block in each of `LANES` rows. Offsets are in bytes, and their checks fold away.
#[derive(Clone, Copy)]
pub(crate) struct Block<S> {
    first: *const u8,
    stride: usize,
    bytes: usize,
    simd: PhantomData<S>,
}

impl<S: Simd> Block<S> {
    /// # Safety
    /// While it is used, `bytes` can be read at `first` and at the next `LANES - 1` strides.
    #[inline(always)]
    pub(crate) unsafe fn new(first: *const u8, stride: usize, bytes: usize) -> Self {
        Self {
            first,
            stride,
            bytes,
            simd: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn word(self, at: usize) -> Words<S> {
        assert!(at + 4 <= self.bytes);
        // SAFETY: the word lies within the block.
        Words(unsafe { S::column(self.first.add(at), self.stride) })
    }

    #[inline(always)]
    pub(super) fn four_words(self, at: usize) -> [Words<S>; 4] {
        assert!(at + 16 <= self.bytes);
        // SAFETY: the words lie within the block.
        let words = unsafe { S::columns(self.first.add(at), self.stride) };
        each!(index in 4 => Words(words[index]))
    }

    #[inline(always)]
    pub(super) fn eight_words(self, at: usize) -> [Words<S>; 8] {
        let halves = [self.four_words(at), self.four_words(at + 16)];
        each!(index in 8 => halves[index / 4][index % 4])
    }

    /// The low halves of 16 bytes, and then their high halves.
    #[inline(always)]
    pub(super) fn nibbles(self, at: usize) -> [Words<S>; 8] {
        let words = self.four_words(at);
        each!(index in 8 => words[index % 4].fields(index / 4 * 4, 4))
    }
}

/// Defines a quantised type by the values and bytes of its block, and how to unpack one.
macro_rules! quantized {
    (
        $format:ident: $count:literal values in $bytes:literal bytes, $values:ty,
        |$block:ident, $give:ident| $body:block
    ) => {
        pub(crate) struct $format;

        impl super::BlockSize for $format {
            const BLOCK: (usize, usize) = ($count, $bytes);
        }

        impl super::Unpack for $format {
            type Values = $values;

            #[inline(always)]
            fn unpack<S: crate::simd::Simd>(
                $block: super::Block<S>,
                mut $give: impl FnMut(super::Group<S>),
            ) $body
        }
    };
}
pub(super) use quantized;
