//! Q2_K: a 4-bit scale and minimum for each half group, 2-bit values of which four groups share 32
//! bytes, and two 16-bit floats.

use super::unpack::{Bits, Factors, Group, quantized};
use crate::simd::each;

quantized!(Q2K: 256 values in 84 bytes, Bits<4, 2>, |block, give| {
    let (units, packed) = (block.word(80), block.four_words(0));
    let (scale, offset) = (units.f16(), (units >> 16).f16() * -1.0);
    for four in 0..2 {
        let words = block.eight_words(16 + 32 * four);
        each!(group in 4 => give(Group {
            values: each!(index in 8 => words[index].fields(2 * group, 2)),
            factors: each!(half in 2 => {
                let (packed, byte) = (packed[2 * four + group / 2], group % 2 * 2 + half);
                Factors {
                    scale: scale * packed.fields(0, 4).byte(byte),
                    offset: offset * packed.fields(4, 4).byte(byte),
                }
            }),
        }));
    }
});
