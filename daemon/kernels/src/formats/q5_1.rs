//! Q5_1: a 16-bit scale and offset, and the values of Q5_0.

use super::q5_0::five_bits;
use super::unpack::{Bits, Factors, Group, quantized};

quantized!(Q5_1: 32 values in 24 bytes, Bits<5>, |block, give| {
    let head = block.word(0);
    let (scale, offset) = (head.f16(), (head >> 16).f16());
    give(Group::new(five_bits(block, 4), Factors { scale, offset }));
});
