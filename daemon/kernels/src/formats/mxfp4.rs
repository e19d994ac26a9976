//! MXFP4: a power of two, and 4-bit floats, whose table holds twice their values.

use super::codebook::raised;
use super::tables::KVALUES_FP4;
use super::unpack::{Bits, Factors, Group, quantized};
use crate::simd::each;

quantized!(Mxfp4: 32 values in 17 bytes, Bits<5>, |block, give| {
    let codes = block.nibbles(1);
    let values = each!(index in 8 => codes[index].translate(const { raised(KVALUES_FP4, 12) }));
    let scale = ((block.word(0) & 0xff) << 23).f32() * 0.5;
    give(Group::new(values, Factors::around(12.0, scale)));
});
