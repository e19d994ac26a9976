//! The unquantised types.

use super::BlockSize;
use crate::simd::{Floats, Simd, Words};

pub(crate) trait Float: BlockSize {
    /// # Safety
    /// `LANES` values from this column can be read.
    unsafe fn load<S: Simd>(row: *const u8, column: usize) -> Floats<S>;
}

macro_rules! floats {
    ($($format:ident: $value:ty, |$from:ident| $load:expr;)*) => {$(
        pub(crate) struct $format;

        impl BlockSize for $format {
            const BLOCK: (usize, usize) = (1, size_of::<$value>());
        }

        impl Float for $format {
            #[inline(always)]
            unsafe fn load<S: Simd>(row: *const u8, column: usize) -> Floats<S> {
                // SAFETY: the caller's promise.
                unsafe {
                    let $from = row.cast::<$value>().add(column);
                    $load
                }
            }
        }
    )*};
}

floats! {
    F32: f32, |from| Floats(S::load(from));
    F16: u16, |from| Floats(S::load_f16(from));
    Bf16: u16, |from| (Words::<S>(S::load_u16(from)) << 16).f32();
}
