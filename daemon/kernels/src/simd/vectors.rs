//! Vectors with operators, so that a kernel reads like the arithmetic of one lane.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use super::ops::{MOST_LANES, Simd, each};

/// A 32-bit word in each lane.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Words<S: Simd>(pub S::Words);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Floats<S: Simd>(pub S::Floats);

/// Each operator takes a vector on its right, or one value for all lanes.
macro_rules! operators {
    ($vector:ident, $scalar:ty: $($operator:ident $method:ident $instruction:ident),*) => {$(
        impl<S: Simd> $operator for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(S::$instruction(self.0, other.0))
            }
        }

        impl<S: Simd> $operator<$scalar> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: $scalar) -> Self {
                self.$method(Self::all(other))
            }
        }
    )*};
}

operators!(Words, u32: BitAnd bitand and, BitOr bitor or, BitXor bitxor xor, Add add add_words);
operators!(Floats, f32: Add add add, Sub sub subtract, Mul mul multiply, Div div divide);

impl<S: Simd> Shl<usize> for Words<S> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, by: usize) -> Self {
        Self(S::shift_left(self.0, by as u32))
    }
}

impl<S: Simd> Shr<usize> for Words<S> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, by: usize) -> Self {
        Self(S::shift_right(self.0, by as u32))
    }
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub(crate) fn all(value: u32) -> Self {
        Self(S::word(value))
    }

    /// Each lane as a signed number.
    #[inline(always)]
    pub(crate) fn floats(self) -> Floats<S> {
        Floats(S::to_floats(self.0))
    }

    /// The 16-bit float in the low half of each lane.
    #[inline(always)]
    pub(crate) fn f16(self) -> Floats<S> {
        Floats(S::low_halves(self.0))
    }

    #[inline(always)]
    pub(crate) fn f32(self) -> Floats<S> {
        Floats(S::from_bits(self.0))
    }

    /// Rearranges each lane's bytes. A source of 4 or more gives 0.
    #[inline(always)]
    fn shuffled(self, sources: [usize; 4]) -> Self {
        let lanes = each!(lane in 4 => each!(byte in 4 => match sources[byte] {
            source @ 0..4 => (4 * lane + source) as u8,
            _ => 0x80,
        }));
        let indices = *lanes.as_flattened().first_chunk().expect("16 bytes");
        Self(S::pick_bytes(self.0, S::table(indices)))
    }

    /// One byte of each lane, as a number.
    #[inline(always)]
    pub(crate) fn byte(self, index: usize) -> Floats<S> {
        self.shuffled([index, 4, 4, 4]).floats()
    }

    /// A field of `width` bits from each byte.
    #[inline(always)]
    pub(crate) fn fields(self, first_bit: usize, width: usize) -> Self {
        self.fields_at(first_bit, width, 0)
    }

    /// A field of `width` bits from each byte, moved up to bit `to`.
    #[inline(always)]
    pub(crate) fn fields_at(self, first_bit: usize, width: usize, to: usize) -> Self {
        let moved = match first_bit.checked_sub(to) {
            Some(by) => self >> by,
            None => self << (to - first_bit),
        };
        moved & ((((1 << width) - 1) << to) * 0x0101_0101)
    }

    /// Spreads the bits of one of a lane's eight nibbles over its bytes, as 0xff or 0.
    #[inline(always)]
    pub(crate) fn spread(self, nibble: usize) -> Self {
        let bits = Self::all(0x0804_0201 << (nibble % 2 * 4));
        Self(S::equal_bytes(
            (self.shuffled([nibble / 2; 4]) & bits).0,
            bits.0,
        ))
    }

    /// Replaces each byte, which is under 16, by its entry in the table.
    #[inline(always)]
    pub(crate) fn translate(self, table: [u8; 16]) -> Self {
        Self(S::pick_bytes(S::table(table), self.0))
    }
}

/// In each half of each lane, an index into a table of `N` entries.
#[derive(Clone, Copy)]
pub(crate) struct Indices<S: Simd, const N: usize>(Words<S>);

impl<S: Simd, const N: usize> Indices<S, N> {
    /// Bits that no index has are ignored.
    #[inline(always)]
    pub(crate) fn new(halves: Words<S>) -> Self {
        const { assert!(N.is_power_of_two() && N <= 1 << 16) };
        Self(halves & ((N as u32 - 1) * 0x0001_0001))
    }

    /// The entries that the low halves name, and those that the high ones do. It is quickest for
    /// indices that were made well before.
    #[inline(always)]
    pub(crate) fn look_up(&self, table: &[u32; N]) -> [Words<S>; 2] {
        // SAFETY: each index lies within the table.
        let [low, high] = unsafe { S::look_up(table.as_ptr(), &self.0.0) };
        [Words(low), Words(high)]
    }
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub(crate) fn all(value: f32) -> Self {
        Self(S::float(value))
    }

    /// The first `LANES` values.
    #[inline(always)]
    pub(crate) fn load(values: &[f32]) -> Self {
        // SAFETY: the slice is long enough.
        Self(unsafe { S::load(values[..S::LANES].as_ptr()) })
    }

    #[inline(always)]
    pub(crate) fn store(self, values: &mut [f32]) {
        // SAFETY: the slice is long enough.
        unsafe { S::store(values[..S::LANES].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> Words<S> {
        Words(S::to_bits(self.0))
    }

    /// `self * factor + term`, rounded once.
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(S::multiply_add(self.0, factor.0, term.0))
    }

    #[inline(always)]
    pub(crate) fn add_product(&mut self, a: Self, b: Self) {
        *self = a.mul_add(b, *self);
    }

    /// A NaN in `self` is kept.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        Self(S::max(other.0, self.0))
    }

    /// A NaN is kept.
    #[inline(always)]
    pub(crate) fn clamp(self, low: f32, high: f32) -> Self {
        Self(S::min(S::float(high), self.max(Self::all(low)).0))
    }

    /// `self`, or `otherwise` in the lanes where `test` is less than `limit`.
    #[inline(always)]
    pub(crate) fn unless_below(self, test: Self, limit: f32, otherwise: f32) -> Self {
        let [limit, otherwise] = [S::float(limit), S::float(otherwise)];
        Self(S::unless_less(test.0, limit, self.0, otherwise))
    }

    /// Two to this power, to about two units in the last place. It must lie within 126 of zero, or
    /// be -127, which gives 0.
    #[inline(always)]
    pub(crate) fn exp2(self) -> Self {
        /// Adding this to a small float leaves the nearest integer, plus 127, in its lowest bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        /// `ln(2)^n / n!`, from the sixth term down.
        const TAYLOR: [f32; 7] = [
            1.540_353e-4,
            1.333_355_8e-3,
            9.618_129e-3,
            5.550_411e-2,
            0.240_226_5,
            LN_2,
            1.0,
        ];

        let shifted = self + ROUNDER;
        let (rest, mut series) = (self - (shifted - ROUNDER), Self::all(TAYLOR[0]));
        each!(term in 6 => series = series.mul_add(rest, Self::all(TAYLOR[term + 1])));
        series * (shifted.bits() << 23).f32()
    }

    #[inline(always)]
    pub(crate) fn sigmoid(self) -> Self {
        Self::all(1.0) / ((self * -LOG2_E).clamp(-100.0, 100.0).exp2() + 1.0)
    }

    #[inline(always)]
    pub(crate) fn tanh(self) -> Self {
        (self * 2.0)
            .sigmoid()
            .mul_add(Self::all(2.0), Self::all(-1.0))
    }

    /// The lanes, and then zeros.
    #[inline(always)]
    pub(crate) fn lanes(self) -> [f32; MOST_LANES] {
        let mut lanes = [0.0; MOST_LANES];
        self.store(&mut lanes);
        lanes
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    pub(crate) fn sums(vectors: [Self; 4]) -> [f32; 4] {
        S::sums(each!(index in 4 => vectors[index].0))
    }
}
