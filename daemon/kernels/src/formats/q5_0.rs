//! Q5_0: a 16-bit scale, the fifth bits of the values, and their low four. Values lie around 16.

use super::unpack::{Bits, Block, Factors, Group, quantized};
use crate::simd::{Simd, Words, each};

#[inline(always)]
pub(super) fn five_bits<S: Simd>(block: Block<S>, at: usize) -> [Words<S>; 8] {
    let (tops, lows) = (block.word(at), block.nibbles(at + 4));
    each!(index in 8 => lows[index] | (tops.spread(index) & 0x1010_1010))
}

quantized!(Q5_0: 32 values in 22 bytes, Bits<5>, |block, give| {
    give(Group::new(five_bits(block, 2), Factors::around(16.0, block.word(0).f16())));
});
