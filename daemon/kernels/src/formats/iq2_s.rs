//! IQ2_S: a 16-bit scale, the low eight bits of the indices, the signs, the top two bits of the
//! indices, and a 4-bit scale for each half group.

use super::codebook::Codebook;
use super::tables::IQ2S_GRID;
use super::unpack::{Bits, Group, quantized};
use crate::simd::each;

static GRID: Codebook<1024> = Codebook::of_eights(&IQ2S_GRID);

quantized!(Iq2S: 256 values in 82 bytes, Bits<7, 2>, |block, give| {
    let (lows, tail) = (block.eight_words(2), block.four_words(66));
    let indices = each!(group in 8 => {
        // Two bits go to the bottom of each byte. An index ignores those above them.
        let tops = tail[group / 4] >> (group % 4 * 8);
        let pairs = (tops & 0x0f) | ((tops & 0xf0) << 12);
        GRID.indices(lows[group], pairs | (pairs << 6))
    });
    let (unit, signs) = (block.word(0).f16() * 0.125, block.eight_words(34));
    for group in 0..8 {
        let scales = tail[2 + group / 4] >> (group % 4 * 8);
        give(Group {
            values: GRID.by_eights(&indices[group], signs[group]),
            factors: each!(half in 2 => GRID.factors(unit, (scales >> (4 * half)) & 15)),
        });
    }
});
