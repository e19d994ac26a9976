//! Eight lanes. Products of bytes are summed in 16 bits for as long as they fit.

use std::arch::x86_64::*;
use std::arch::{asm, is_x86_feature_detected as has};
use std::mem::transmute;

use super::ops::{Simd, align_stack, each, intrinsics};

#[derive(Clone, Copy)]
pub(super) struct Avx2;

type Words = __m256i;
type Floats = __m256;

pub(super) fn is_available() -> bool {
    has!("avx2") && has!("fma") && has!("f16c")
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn call<T>(work: impl FnOnce() -> T) -> T {
    align_stack::<Floats>();
    work()
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(mut a: Words) -> Words {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const SUMS_WHOLE_LANES: bool = false;
    type Words = Words;
    type Floats = Floats;

    #[inline(always)]
    fn call<T>(work: impl FnOnce() -> T) -> T {
        // SAFETY: the CPU has the instructions, as the parent module's head explains.
        unsafe { call(work) }
    }

    intrinsics! {
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }

        fn word(value: u32) -> Words { _mm256_set1_epi32(value as i32) }
        unsafe fn columns(first: *const u8, stride: usize) -> [Words; 4] {
            let [a, b, c, d] = each!(row in 4 => _mm256_loadu2_m128i(first.add((row + 4) * stride).cast(), first.add(row * stride).cast()));
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        unsafe fn column(first: *const u8, stride: usize) -> Words {
            transmute::<[u32; 8], Words>(each!(row in 8 => first.add(row * stride).cast::<u32>().read_unaligned()))
        }
        // Scalar loads, since most CPUs gather slowly. Volatile ones keep the
        // indices in memory, from where they come cheaper than out of a register.
        unsafe fn look_up(table: *const u32, indices: &Words) -> [Words; 2] {
            let lanes = each!(lane in 8 => std::ptr::from_ref(indices).cast::<u32>().add(lane).read_volatile());
            each!(half in 2 => transmute::<[u32; 8], Words>(each!(lane in 8 => *table.add((lanes[lane] >> (16 * half) & 0xffff) as usize))))
        }
        fn and(a: Words, b: Words) -> Words { _mm256_and_si256(a, b) }
        fn or(a: Words, b: Words) -> Words { _mm256_or_si256(a, b) }
        fn xor(a: Words, b: Words) -> Words { _mm256_xor_si256(a, b) }
        fn add_words(a: Words, b: Words) -> Words { _mm256_add_epi32(a, b) }
        fn shift_left(a: Words, by: u32) -> Words { _mm256_sllv_epi32(a, Self::word(by)) }
        fn shift_right(a: Words, by: u32) -> Words { _mm256_srlv_epi32(a, Self::word(by)) }
        fn table(bytes: [u8; 16]) -> Words { transmute::<[[u8; 16]; 2], Words>([bytes; 2]) }
        fn pick_bytes(table: Words, indices: Words) -> Words { _mm256_shuffle_epi8(table, indices) }
        fn equal_bytes(a: Words, b: Words) -> Words { _mm256_cmpeq_epi8(a, b) }
        fn add_products(sums: Words, unsigned: Words, signed: Words) -> Words {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(unsigned, signed))
        }
        fn settle(a: Words) -> Words { settle(a) }
        fn whole_sums(sums: Words, shift: u32) -> Words { _mm256_madd_epi16(sums, _mm256_set1_epi16(1 << shift)) }
        fn equal_halves(values: &[u16; 64], wanted: u16) -> u64 {
            let equal = each!(index in 4 => _mm256_cmpeq_epi16(_mm256_loadu_si256(values[16 * index..].as_ptr().cast()), _mm256_set1_epi16(wanted as i16)));
            let [low, high] = each!(half in 2 => {
                let bytes = _mm256_packs_epi16(equal[2 * half], equal[2 * half + 1]);
                u64::from(_mm256_movemask_epi8(_mm256_permute4x64_epi64::<0xd8>(bytes)) as u32)
            });
            high << 32 | low
        }
        fn largest_words(a: Words, b: Words) -> Words { _mm256_max_epu32(a, b) }
        fn largest_word(a: Words) -> u32 {
            let four = _mm_max_epu32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0x4e>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<0xb1>(two))) as u32
        }
        unsafe fn store_bytes(to: *mut i8, a: Words) {
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(shorts, shorts))
        }

        fn to_floats(a: Words) -> Floats { _mm256_cvtepi32_ps(a) }
        fn round(a: Floats) -> Words { _mm256_cvtps_epi32(a) }
        fn low_halves(a: Words) -> Floats {
            let packed = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0x08>(packed)))
        }
        fn half(bits: u16) -> Floats { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }
        fn from_bits(a: Words) -> Floats { _mm256_castsi256_ps(a) }
        fn to_bits(a: Floats) -> Words { _mm256_castps_si256(a) }

        unsafe fn load(from: *const f32) -> Floats { _mm256_loadu_ps(from) }
        unsafe fn load_f16(from: *const u16) -> Floats { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn load_u16(from: *const u16) -> Words { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) }
        unsafe fn load_i8(from: *const i8) -> Words { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())) }
        unsafe fn store(to: *mut f32, a: Floats) { _mm256_storeu_ps(to, a) }
        fn float(value: f32) -> Floats { _mm256_set1_ps(value) }
        fn add(a: Floats, b: Floats) -> Floats { _mm256_add_ps(a, b) }
        fn subtract(a: Floats, b: Floats) -> Floats { _mm256_sub_ps(a, b) }
        fn multiply(a: Floats, b: Floats) -> Floats { _mm256_mul_ps(a, b) }
        fn divide(a: Floats, b: Floats) -> Floats { _mm256_div_ps(a, b) }
        fn multiply_add(a: Floats, b: Floats, c: Floats) -> Floats { _mm256_fmadd_ps(a, b, c) }
        fn max(a: Floats, b: Floats) -> Floats { _mm256_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm256_min_ps(a, b) }
        fn unless_less(a: Floats, b: Floats, value: Floats, otherwise: Floats) -> Floats {
            _mm256_blendv_ps(value, otherwise, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn sums(vectors: [Floats; 4]) -> [f32; 4] {
            let [ab, cd] = each!(pair in 2 => {
                let (a, b) = (vectors[2 * pair], vectors[2 * pair + 1]);
                _mm256_add_ps(_mm256_blend_ps::<0xaa>(a, b), _mm256_permute_ps::<0xb1>(_mm256_blend_ps::<0xaa>(b, a)))
            });
            let halves = _mm256_add_ps(_mm256_blend_ps::<0xcc>(ab, cd), _mm256_shuffle_ps::<0x4e>(ab, cd));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }
}
