//! One row in a vector. Products are summed in 16 bits for as long as they cannot overflow.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Rows, Set, Simd, Values, intrinsics};

pub(crate) struct Avx2;

type Ints = __m256i;
type Floats = __m256;

intrinsics! {
    fn activations(set: &Set, vector: usize) -> Ints { _mm256_loadu_si256(set[vector].as_ptr().cast()) }
    fn widen(sums: Ints) -> Ints { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
    fn two_products(weights: &[Ints; 4], set: &Set, first: usize) -> Ints {
        _mm256_add_epi16(
            _mm256_maddubs_epi16(weights[first], activations(set, first)),
            _mm256_maddubs_epi16(weights[first + 1], activations(set, first + 1)),
        )
    }
    fn four_products(weights: &[Ints; 4], set: &Set) -> Ints {
        _mm256_add_epi16(two_products(weights, set, 0), two_products(weights, set, 2))
    }
    fn signed_product(weights: &[Ints; 4], set: &Set, vector: usize) -> Ints {
        let weights = weights[vector];
        widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations(set, vector), weights)))
    }
    // Two vectors whose sum holds the sum of `a`'s halves, then that of `b`'s.
    fn halves(a: Ints, b: Ints) -> [Ints; 2] {
        [_mm256_blend_epi32::<0xf0>(a, b), _mm256_permute2x128_si256::<0x21>(a, b)]
    }
}

/// Adds up the lanes of each vector. AVX-512 uses it too, so that both round alike.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
pub(crate) unsafe fn sums([a, b, c, d, e, f, g, h]: [Floats; 8]) -> [f32; 8] {
    intrinsics! {
        fn pairs(a: Floats, b: Floats) -> Floats {
            _mm256_add_ps(_mm256_blend_ps::<0xaa>(a, b), _mm256_permute_ps::<0xb1>(_mm256_blend_ps::<0xaa>(b, a)))
        }
        fn fours(a: Floats, b: Floats) -> Floats {
            _mm256_add_ps(_mm256_blend_ps::<0xcc>(a, b), _mm256_shuffle_ps::<0x4e>(a, b))
        }
    }
    // SAFETY: the caller's promise; a vector is eight floats.
    unsafe {
        let (low, high) = (
            fours(pairs(a, b), pairs(c, d)),
            fours(pairs(e, f), pairs(g, h)),
        );
        transmute(_mm256_add_ps(
            _mm256_blend_ps::<0xf0>(low, high),
            _mm256_permute2f128_ps::<0x21>(low, high),
        ))
    }
}

impl Simd for Avx2 {
    const ROWS: usize = 1;
    const SIGNED_OFFSET: f32 = 0.0;
    type Ints = Ints;
    type Floats = Floats;

    intrinsics! {
        fn load(rows: Rows) -> Ints { _mm256_loadu_si256(rows.0[0].cast()) }
        fn load_twice(rows: Rows) -> Ints { _mm256_broadcastsi128_si256(_mm_loadu_si128(rows.0[0].cast())) }
        fn gather(rows: Rows, lanes: impl Fn(*const u8) -> [i32; 8]) -> Ints { transmute::<[i32; 8], Ints>(lanes(rows.0[0])) }
        fn gather_halves(rows: Rows, halves: impl Fn(*const u8) -> [u16; 8]) -> Floats {
            _mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(halves(rows.0[0])))
        }
        fn load_half_pair(rows: Rows) -> [Floats; 2] {
            let both = _mm256_cvtph_ps(_mm_set1_epi32(rows.0[0].cast::<i32>().read_unaligned()));
            [_mm256_moveldup_ps(both), _mm256_movehdup_ps(both)]
        }
        fn lanes(lanes: [u32; 8]) -> Ints { transmute::<[u32; 8], Ints>(lanes) }
        fn float_lanes(lanes: &[f32; 8]) -> Floats { _mm256_loadu_ps(lanes.as_ptr()) }

        fn and(a: Ints, b: Ints) -> Ints { _mm256_and_si256(a, b) }
        fn or(a: Ints, b: Ints) -> Ints { _mm256_or_si256(a, b) }
        fn shift_left(a: Ints, by: Ints) -> Ints { _mm256_sllv_epi32(a, by) }
        fn shift_right(a: Ints, by: Ints) -> Ints { _mm256_srlv_epi32(a, by) }
        fn shift_right_signed(a: Ints, by: Ints) -> Ints { _mm256_srav_epi32(a, by) }
        fn pick_bytes(table: Ints, indices: Ints) -> Ints { _mm256_shuffle_epi8(table, indices) }
        fn multiply_bytes(unsigned: Ints, signed: Ints) -> Ints { _mm256_maddubs_epi16(unsigned, signed) }
        fn transpose(vectors: [Ints; 4]) -> [Ints; 4] {
            let [a, b, c, d] = vectors;
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }

        fn dot(values: Values, weights: &[Ints; 4], set: &Set) -> Ints {
            match values {
                Values::Under16 | Values::Under32 => widen(four_products(weights, set)),
                Values::Under64 => {
                    _mm256_add_epi32(widen(two_products(weights, set, 0)), widen(two_products(weights, set, 2)))
                }
                Values::Signed => _mm256_add_epi32(
                    _mm256_add_epi32(signed_product(weights, set, 0), signed_product(weights, set, 1)),
                    _mm256_add_epi32(signed_product(weights, set, 2), signed_product(weights, set, 3)),
                ),
            }
        }
        fn dot_groups(values: Values, weights: &[[Ints; 4]; 2], sets: &[Set; 2]) -> Ints {
            if values == Values::Under16 {
                let [a, b] = halves(four_products(&weights[0], &sets[0]), four_products(&weights[1], &sets[1]));
                widen(_mm256_add_epi16(a, b))
            } else {
                let [a, b] = halves(Self::dot(values, &weights[0], &sets[0]), Self::dot(values, &weights[1], &sets[1]));
                _mm256_add_epi32(a, b)
            }
        }

        fn to_floats(a: Ints) -> Floats { _mm256_cvtepi32_ps(a) }
        fn bits_as_floats(a: Ints) -> Floats { _mm256_castsi256_ps(a) }
        fn multiply(a: Floats, b: Floats) -> Floats { _mm256_mul_ps(a, b) }
        fn add_product(sum: Floats, a: Floats, b: Floats) -> Floats { _mm256_fmadd_ps(a, b, sum) }
        fn subtract_product(sum: Floats, a: Floats, b: Floats) -> Floats { _mm256_fnmadd_ps(a, b, sum) }
        fn row_sums(vectors: *const Floats, stride: usize) -> [f32; 8] {
            sums(std::array::from_fn(|row| *vectors.add(row * stride)))
        }
    }
}
