//! The weight types, a file for each.
//!
//! A quantised type says how to unpack a block. Each lane of a vector holds another row of the
//! matrix, so that code reads like the type's definition for one row.

mod block_size;
mod codebook;
mod floats;
mod iq2_s;
mod iq2_xs;
mod iq2_xxs;
mod iq3_s;
mod iq3_xxs;
mod iq4_nl;
mod iq4_xs;
mod mxfp4;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
mod tables;
mod unpack;

pub(crate) use floats::{F16, F32, Float};
pub(crate) use unpack::{Block, Group, Unpack, Values};

use crate::product::{self, Multiply};
use crate::rows::Form;
use crate::simd::Simd;
use block_size::BlockSize;

macro_rules! formats {
    ($($format:ident = $name:literal, $product:ident of $module:ident;)*) => {
        /// The weight types that have a kernel.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Format {
            $($format),*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$format),*];

            /// ggml's name for it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$format => $name),*
                }
            }

            /// The values and the bytes of one of the file's blocks.
            #[inline]
            pub const fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$format => <$module::$format as BlockSize>::BLOCK),*
                }
            }

            /// Its product, and the form in which that takes its input.
            pub(crate) fn product<S: Simd>(self) -> (Multiply, Form) {
                match self {
                    $(Self::$format => product::$product::of::<S, $module::$format>()),*
                }
            }
        }
    };
}

formats! {
    F32 = "f32", float of floats;
    F16 = "f16", float of floats;
    Bf16 = "bf16", float of floats;
    Q4_0 = "q4_0", integer of q4_0;
    Q4_1 = "q4_1", integer of q4_1;
    Q5_0 = "q5_0", integer of q5_0;
    Q5_1 = "q5_1", integer of q5_1;
    Q8_0 = "q8_0", integer of q8_0;
    Q2K = "q2_K", integer of q2_k;
    Q3K = "q3_K", integer of q3_k;
    Q4K = "q4_K", integer of q4_k;
    Q5K = "q5_K", integer of q5_k;
    Q6K = "q6_K", integer of q6_k;
    Iq2Xxs = "iq2_xxs", integer of iq2_xxs;
    Iq2Xs = "iq2_xs", integer of iq2_xs;
    Iq2S = "iq2_s", integer of iq2_s;
    Iq3Xxs = "iq3_xxs", integer of iq3_xxs;
    Iq3S = "iq3_s", integer of iq3_s;
    Iq4Nl = "iq4_nl", integer of iq4_nl;
    Iq4Xs = "iq4_xs", integer of iq4_xs;
    Mxfp4 = "mxfp4", integer of mxfp4;
}

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|format| format.name() == name)
    }

    #[inline]
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block().0 * self.block().1
    }
}
