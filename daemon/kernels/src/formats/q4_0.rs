//! Q4_0: a 16-bit scale, and 4-bit values around 8.

use super::unpack::{Bits, Factors, Group, quantized};

quantized!(Q4_0: 32 values in 18 bytes, Bits<4>, |block, give| {
    give(Group::new(block.nibbles(2), Factors::around(8.0, block.word(0).f16())));
});
