//! Q4_1: a 16-bit scale and offset, and 4-bit values.

use super::unpack::{Bits, Factors, Group, quantized};

quantized!(Q4_1: 32 values in 20 bytes, Bits<4>, |block, give| {
    let head = block.word(0);
    let (scale, offset) = (head.f16(), (head >> 16).f16());
    give(Group::new(block.nibbles(4), Factors { scale, offset }));
});
