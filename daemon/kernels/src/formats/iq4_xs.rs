//! IQ4_XS: a 16-bit scale, the top two and the low four bits of a scale around 32 for each group,
//! and the values of IQ4_NL.

use super::iq4_nl::group;
use super::unpack::{Bits, quantized};

quantized!(Iq4Xs: 256 values in 136 bytes, Bits<8>, |block, give| {
    let [head, mut lows, ..] = block.four_words(0);
    let (unit, mut tops) = (head.f16(), head >> 12);
    for index in 0..8 {
        let scale = ((lows & 0x0f) | (tops & 0x30)).floats() - 32.0;
        give(group(block, 8 + 16 * index, unit * scale));
        (lows, tops) = (lows >> 4, tops >> 2);
    }
});
