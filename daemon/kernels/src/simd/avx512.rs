//! Two rows in a vector, which share each load of activations. VNNI sums products in 32 bits.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Rows, Set, Simd, Values, avx2, intrinsics};

pub(crate) struct Avx512;

type Ints = __m512i;
type Floats = __m512;

intrinsics! {
    fn join(first: __m256i, second: __m256i) -> Ints { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second) }
    fn sixteen_twice(at: *const u8) -> __m256i { _mm256_broadcastsi128_si256(_mm_loadu_si128(at.cast())) }
    fn four_times(at: *const u8) -> __m128i { _mm_set1_epi32(at.cast::<i32>().read_unaligned()) }
}

impl Simd for Avx512 {
    const ROWS: usize = 2;
    const SIGNED_OFFSET: f32 = 128.0;
    type Ints = Ints;
    type Floats = Floats;

    intrinsics! {
        fn load(rows: Rows) -> Ints { join(_mm256_loadu_si256(rows.0[0].cast()), _mm256_loadu_si256(rows.0[1].cast())) }
        fn load_twice(rows: Rows) -> Ints { join(sixteen_twice(rows.0[0]), sixteen_twice(rows.0[1])) }
        fn gather(rows: Rows, lanes: impl Fn(*const u8) -> [i32; 8]) -> Ints {
            transmute::<[[i32; 8]; 2], Ints>([lanes(rows.0[0]), lanes(rows.0[1])])
        }
        fn gather_halves(rows: Rows, halves: impl Fn(*const u8) -> [u16; 8]) -> Floats {
            _mm512_cvtph_ps(transmute::<[[u16; 8]; 2], __m256i>([halves(rows.0[0]), halves(rows.0[1])]))
        }
        fn load_half_pair(rows: Rows) -> [Floats; 2] {
            let both = _mm512_cvtph_ps(_mm256_set_m128i(four_times(rows.0[1]), four_times(rows.0[0])));
            [_mm512_moveldup_ps(both), _mm512_movehdup_ps(both)]
        }
        fn lanes(lanes: [u32; 8]) -> Ints { transmute::<[[u32; 8]; 2], Ints>([lanes; 2]) }
        fn float_lanes(lanes: &[f32; 8]) -> Floats { _mm512_broadcast_f32x8(_mm256_loadu_ps(lanes.as_ptr())) }

        fn and(a: Ints, b: Ints) -> Ints { _mm512_and_si512(a, b) }
        fn or(a: Ints, b: Ints) -> Ints { _mm512_or_si512(a, b) }
        fn shift_left(a: Ints, by: Ints) -> Ints { _mm512_sllv_epi32(a, by) }
        fn shift_right(a: Ints, by: Ints) -> Ints { _mm512_srlv_epi32(a, by) }
        fn shift_right_signed(a: Ints, by: Ints) -> Ints { _mm512_srav_epi32(a, by) }
        fn pick_bytes(table: Ints, indices: Ints) -> Ints { _mm512_shuffle_epi8(table, indices) }
        fn multiply_bytes(unsigned: Ints, signed: Ints) -> Ints { _mm512_maddubs_epi16(unsigned, signed) }
        fn transpose(vectors: [Ints; 4]) -> [Ints; 4] {
            let [a, b, c, d] = vectors;
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }

        fn dot(values: Values, weights: &[Ints; 4], set: &Set) -> Ints {
            let to_unsigned = _mm512_set1_epi8(if values == Values::Signed { i8::MIN } else { 0 });
            let mut sums = _mm512_setzero_si512();
            for (&weights, activations) in weights.iter().zip(set) {
                let activations = _mm512_broadcast_i64x4(_mm256_loadu_si256(activations.as_ptr().cast()));
                sums = _mm512_dpbusd_epi32(sums, _mm512_xor_si512(weights, to_unsigned), activations);
            }
            sums
        }
        fn dot_groups(values: Values, weights: &[[Ints; 4]; 2], sets: &[Set; 2]) -> Ints {
            let (a, b) = (Self::dot(values, &weights[0], &sets[0]), Self::dot(values, &weights[1], &sets[1]));
            let other_halves = _mm512_permutex2var_epi64(a, _mm512_setr_epi64(2, 3, 8, 9, 6, 7, 12, 13), b);
            _mm512_add_epi32(_mm512_mask_blend_epi64(0xcc, a, b), other_halves)
        }

        fn to_floats(a: Ints) -> Floats { _mm512_cvtepi32_ps(a) }
        fn bits_as_floats(a: Ints) -> Floats { _mm512_castsi512_ps(a) }
        fn multiply(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn add_product(sum: Floats, a: Floats, b: Floats) -> Floats { _mm512_fmadd_ps(a, b, sum) }
        fn subtract_product(sum: Floats, a: Floats, b: Floats) -> Floats { _mm512_fnmadd_ps(a, b, sum) }
        fn row_sums(vectors: *const Floats, stride: usize) -> [f32; 8] {
            avx2::sums(std::array::from_fn(|row| *vectors.add(row / 2 * stride).cast::<__m256>().add(row % 2)))
        }
    }
}
