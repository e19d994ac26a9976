//! What each instruction set has to provide, and the macros that keep a kernel inlined.

pub(crate) const MOST_LANES: usize = 16;
pub(crate) const CACHE_LINE: usize = 64;

/// The instructions behind `Words` and `Floats`, which say what most of them do.
///
/// An unsafe function needs the memory that it names to be valid.
pub(crate) trait Simd: Copy {
    const LANES: usize;
    /// Whether [`Self::add_products`] keeps its sums in 32 bits, and not in two halves of 16.
    const SUMS_WHOLE_LANES: bool;
    type Words: Copy;
    type Floats: Copy;

    /// Runs `work` as a function of its own, compiled for these instructions.
    fn call<T>(work: impl FnOnce() -> T) -> T;
    /// Asks for a cache line, at any address.
    fn prefetch(at: *const u8);

    fn word(value: u32) -> Self::Words;
    /// Four words at the start of each of `LANES` rows, as a vector for each word.
    unsafe fn columns(first: *const u8, stride: usize) -> [Self::Words; 4];
    /// The word at the start of each of `LANES` rows.
    unsafe fn column(first: *const u8, stride: usize) -> Self::Words;
    /// The entries that the low and the high half of each lane name.
    unsafe fn look_up(table: *const u32, indices: &Self::Words) -> [Self::Words; 2];
    fn and(a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(a: Self::Words, b: Self::Words) -> Self::Words;
    fn add_words(a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(a: Self::Words, by: u32) -> Self::Words;
    fn shift_right(a: Self::Words, by: u32) -> Self::Words;
    /// The same sixteen bytes in each four lanes.
    fn table(bytes: [u8; 16]) -> Self::Words;
    /// Looks bytes up within each four lanes. An index with its top bit set gives 0.
    fn pick_bytes(table: Self::Words, indices: Self::Words) -> Self::Words;
    /// 0xff where the bytes are equal, and else 0.
    fn equal_bytes(a: Self::Words, b: Self::Words) -> Self::Words;
    /// Adds each lane's four products of an unsigned and a signed byte to `sums`.
    fn add_products(sums: Self::Words, unsigned: Self::Words, signed: Self::Words) -> Self::Words;
    /// Gives its argument, which the compiler must have computed by now. It would otherwise
    /// reorder whole-number sums until they no longer fit the registers.
    fn settle(a: Self::Words) -> Self::Words;
    /// The sums of [`Self::add_products`] as one number a lane, times two to the power of `shift`.
    fn whole_sums(sums: Self::Words, shift: u32) -> Self::Words;
    /// A bit for each of the values that equals `wanted`.
    fn equal_halves(values: &[u16; 64], wanted: u16) -> u64;
    fn largest_words(a: Self::Words, b: Self::Words) -> Self::Words;
    fn largest_word(a: Self::Words) -> u32;
    /// Stores lanes that hold signed bytes, as `LANES` bytes.
    unsafe fn store_bytes(to: *mut i8, a: Self::Words);

    fn to_floats(a: Self::Words) -> Self::Floats;
    /// The nearest whole numbers.
    fn round(a: Self::Floats) -> Self::Words;
    /// The 16-bit float in the low half of each lane.
    fn low_halves(a: Self::Words) -> Self::Floats;
    /// One 16-bit float, in all lanes.
    fn half(bits: u16) -> Self::Floats;
    fn from_bits(a: Self::Words) -> Self::Floats;
    fn to_bits(a: Self::Floats) -> Self::Words;

    unsafe fn load(from: *const f32) -> Self::Floats;
    unsafe fn load_f16(from: *const u16) -> Self::Floats;
    unsafe fn load_u16(from: *const u16) -> Self::Words;
    unsafe fn load_i8(from: *const i8) -> Self::Words;
    unsafe fn store(to: *mut f32, a: Self::Floats);
    fn float(value: f32) -> Self::Floats;
    fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn subtract(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn divide(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn multiply_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `value` where `a < b` does not hold, and else `otherwise`.
    fn unless_less(
        a: Self::Floats,
        b: Self::Floats,
        value: Self::Floats,
        otherwise: Self::Floats,
    ) -> Self::Floats;
    /// The sum of each vector's lanes.
    fn sums(vectors: [Self::Floats; 4]) -> [f32; 4];
}

/// The compiler aligns a frame only for its variables. Vectors that it spills could otherwise lie
/// across cache lines or pages, where a sum is slow to store and load again.
#[inline(always)]
pub(super) fn align_stack<Vector>() {
    std::hint::black_box(&mut std::mem::MaybeUninit::<Vector>::uninit());
}

/// Defines functions of [`Simd`] that are each an expression of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ ($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the CPU has the instructions, as the head of `simd` explains, and the caller
            // of an unsafe function vouches for the memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use intrinsics;

/// An array with an expression for each index. Unlike `array::from_fn` it is always inlined and
/// unrolled, so that vectors stay in registers and indices are constants.
macro_rules! each {
    ($index:ident in $count:expr => $value:expr) => {
        $crate::simd::unrolled::<_, { $count }>(
            #[inline(always)]
            |$index: usize| $value,
        )
    };
}
pub(crate) use each;

#[inline(always)]
pub(crate) fn unrolled<T: Copy, const N: usize>(mut value: impl FnMut(usize) -> T) -> [T; N] {
    const { assert!(N <= 8) };
    let mut values = [value(0); N];
    macro_rules! indices {
        ($($index:literal)*) => {$(
            if const { $index < N } {
                values[$index % N] = value($index);
            }
        )*};
    }
    indices!(1 2 3 4 5 6 7);
    values
}

/// Runs a block as a function of its own, compiled for the instructions.
macro_rules! compiled {
    ($simd:ident, $work:expr) => {
        $simd::call(
            #[inline(always)]
            move || $work,
        )
    };
}
pub(crate) use compiled;
