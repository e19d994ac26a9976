//! Q8_0: a 16-bit scale, and signed bytes.

use super::unpack::{Bits, Factors, Group, quantized};
use crate::simd::each;

quantized!(Q8_0: 32 values in 34 bytes, Bits<8>, |block, give| {
    let signed = block.eight_words(2);
    let values = each!(index in 8 => signed[index] ^ 0x8080_8080);
    give(Group::new(values, Factors::around(128.0, block.word(0).f16())));
});
