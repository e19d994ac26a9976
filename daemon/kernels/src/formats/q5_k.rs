//! Q5_K: as Q4_K, with 32 more bytes before the values. Bit `g` of each is the fifth bit of a value
//! of group `g`.

use super::q4_k::Head;
use super::unpack::{Bits, Group, quantized};
use crate::simd::each;

quantized!(Q5K: 256 values in 176 bytes, Bits<5>, |block, give| {
    let (head, tops) = (Head::of(block), block.eight_words(16));
    each!(pair in 4 => {
        let lows = block.eight_words(48 + 32 * pair);
        each!(half in 2 => {
            let group = 2 * pair + half;
            let values = each!(index in 8 => {
                lows[index].fields(4 * half, 4) | tops[index].fields_at(group, 1, 4)
            });
            give(Group::new(values, head.factors(group)));
        });
    });
});
