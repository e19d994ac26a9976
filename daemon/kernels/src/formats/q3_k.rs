//! Q3_K: the top bits of values around 4, as in Q5_K; their low two, as in Q2_K; the low four and
//! the top two bits of a scale around 32 for each half group; and a 16-bit scale.

use super::unpack::{Bits, Factors, Group, quantized};
use crate::simd::each;

quantized!(Q3K: 256 values in 110 bytes, Bits<4, 2>, |block, give| {
    let [_, early, late, scale_tops] = block.four_words(92);
    let scales = each!(word in 4 => {
        [early, late][word % 2].fields(word / 2 * 4, 4) | scale_tops.fields_at(2 * word, 2, 4)
    });
    let (unit, tops) = ((block.word(106) >> 16).f16(), block.eight_words(0));
    each!(four in 2 => {
        let lows = block.eight_words(32 + 32 * four);
        each!(group in 4 => give(Group {
            values: each!(index in 8 => {
                lows[index].fields(2 * group, 2) | tops[index].fields_at(4 * four + group, 1, 2)
            }),
            factors: each!(half in 2 => {
                let scale = scales[2 * four + group / 2].byte(group % 2 * 2 + half) - 32.0;
                Factors::around(4.0, unit * scale)
            }),
        }));
    });
});
