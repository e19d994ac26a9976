//! Q6_K: the low four bits of values around 32, their top two, a signed scale for each half group,
//! and a 16-bit scale. Four groups share 64 bytes of the first and 32 of the second.

use super::unpack::{Bits, Factors, Group, quantized};
use crate::simd::each;

quantized!(Q6K: 256 values in 210 bytes, Bits<6, 2>, |block, give| {
    let (unit, scales) = ((block.word(206) >> 16).f16(), block.four_words(192));
    // A byte at the top of a word keeps its sign.
    let unit = unit * 2f32.powi(-24);
    for four in 0..2 {
        let tops = block.eight_words(128 + 32 * four);
        let lows = each!(run in 2 => block.eight_words(64 * four + 32 * run));
        each!(group in 4 => give(Group {
            values: each!(index in 8 => {
                let low = lows[group % 2][index].fields(group / 2 * 4, 4);
                low | tops[index].fields_at(2 * group, 2, 4)
            }),
            factors: each!(half in 2 => {
                let (word, byte) = (scales[2 * four + group / 2], group % 2 * 2 + half);
                let scale = (word << (24 - 8 * byte)) & 0xff00_0000;
                Factors::around(32.0, unit * scale.floats())
            }),
        }));
    }
});
