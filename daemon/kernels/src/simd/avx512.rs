//! Sixteen lanes. VNNI sums products of bytes in 32 bits.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::{self, Avx2};
use super::ops::{Simd, align_stack, each, intrinsics};

#[derive(Clone, Copy)]
pub(super) struct Avx512;

type Words = __m512i;
type Floats = __m512;

pub(super) fn is_available() -> bool {
    (avx2::is_available() && has!("avx512f") && has!("avx512vl"))
        && (has!("avx512bw") && has!("avx512dq") && has!("avx512vnni"))
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")]
fn call<T>(work: impl FnOnce() -> T) -> T {
    align_stack::<Floats>();
    work()
}

intrinsics! {
    fn join(low: __m256i, high: __m256i) -> Words { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const SUMS_WHOLE_LANES: bool = true;
    type Words = Words;
    type Floats = Floats;

    #[inline(always)]
    fn call<T>(work: impl FnOnce() -> T) -> T {
        // SAFETY: the CPU has the instructions, as the parent module's head explains.
        unsafe { call(work) }
    }

    #[inline(always)]
    fn prefetch(at: *const u8) {
        Avx2::prefetch(at);
    }

    #[inline(always)]
    fn equal_halves(values: &[u16; 64], wanted: u16) -> u64 {
        Avx2::equal_halves(values, wanted)
    }

    /// A product and its sum are one instruction, which the compiler cannot take apart.
    #[inline(always)]
    fn settle(a: Words) -> Words {
        a
    }

    intrinsics! {
        fn word(value: u32) -> Words { _mm512_set1_epi32(value as i32) }
        unsafe fn columns(first: *const u8, stride: usize) -> [Words; 4] {
            let [a, b, c, d] = each!(row in 4 => {
                let [low, high] = each!(half in 2 => {
                    let row = first.add((8 * half + row) * stride);
                    _mm256_loadu2_m128i(row.add(4 * stride).cast(), row.cast())
                });
                join(low, high)
            });
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        unsafe fn column(first: *const u8, stride: usize) -> Words {
            join(Avx2::column(first, stride), Avx2::column(first.add(8 * stride), stride))
        }
        unsafe fn look_up(table: *const u32, indices: &Words) -> [Words; 2] {
            let [low, high] = each!(half in 2 => Avx2::look_up(table, &*std::ptr::from_ref(indices).cast::<__m256i>().add(half)));
            each!(half in 2 => join(low[half], high[half]))
        }
        fn and(a: Words, b: Words) -> Words { _mm512_and_si512(a, b) }
        fn or(a: Words, b: Words) -> Words { _mm512_or_si512(a, b) }
        fn xor(a: Words, b: Words) -> Words { _mm512_xor_si512(a, b) }
        fn add_words(a: Words, b: Words) -> Words { _mm512_add_epi32(a, b) }
        fn shift_left(a: Words, by: u32) -> Words { _mm512_sllv_epi32(a, Self::word(by)) }
        fn shift_right(a: Words, by: u32) -> Words { _mm512_srlv_epi32(a, Self::word(by)) }
        fn table(bytes: [u8; 16]) -> Words { transmute::<[[u8; 16]; 4], Words>([bytes; 4]) }
        fn pick_bytes(table: Words, indices: Words) -> Words { _mm512_shuffle_epi8(table, indices) }
        fn equal_bytes(a: Words, b: Words) -> Words { _mm512_movm_epi8(_mm512_cmpeq_epi8_mask(a, b)) }
        fn add_products(sums: Words, unsigned: Words, signed: Words) -> Words { _mm512_dpbusd_epi32(sums, unsigned, signed) }
        fn whole_sums(sums: Words, shift: u32) -> Words { _mm512_sllv_epi32(sums, Self::word(shift)) }
        fn largest_words(a: Words, b: Words) -> Words { _mm512_max_epu32(a, b) }
        fn largest_word(a: Words) -> u32 { _mm512_reduce_max_epu32(a) }
        unsafe fn store_bytes(to: *mut i8, a: Words) { _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(a)) }

        fn to_floats(a: Words) -> Floats { _mm512_cvtepi32_ps(a) }
        fn round(a: Floats) -> Words { _mm512_cvtps_epi32(a) }
        fn low_halves(a: Words) -> Floats { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)) }
        fn half(bits: u16) -> Floats { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }
        fn from_bits(a: Words) -> Floats { _mm512_castsi512_ps(a) }
        fn to_bits(a: Floats) -> Words { _mm512_castps_si512(a) }

        unsafe fn load(from: *const f32) -> Floats { _mm512_loadu_ps(from) }
        unsafe fn load_f16(from: *const u16) -> Floats { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_u16(from: *const u16) -> Words { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_i8(from: *const i8) -> Words { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
        unsafe fn store(to: *mut f32, a: Floats) { _mm512_storeu_ps(to, a) }
        fn float(value: f32) -> Floats { _mm512_set1_ps(value) }
        fn add(a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn subtract(a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn multiply(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn divide(a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn multiply_add(a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
        fn max(a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn unless_less(a: Floats, b: Floats, value: Floats, otherwise: Floats) -> Floats {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), value, otherwise)
        }
        fn sums(vectors: [Floats; 4]) -> [f32; 4] {
            Avx2::sums(each!(index in 4 => _mm256_add_ps(_mm512_castps512_ps256(vectors[index]), _mm512_extractf32x8_ps::<1>(vectors[index]))))
        }
    }
}
