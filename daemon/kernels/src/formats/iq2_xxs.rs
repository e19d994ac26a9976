//! IQ2_XXS: a 16-bit scale, and two words for each group: four indices, and then signs and a
//! 4-bit scale.

use super::codebook::{Codebook, packed_signs};
use super::tables::IQ2XXS_GRID;
use super::unpack::{Bits, Group, quantized};
use crate::simd::{Words, each};

static GRID: Codebook<256> = Codebook::of_eights(&IQ2XXS_GRID);

quantized!(Iq2Xxs: 256 values in 66 bytes, Bits<7>, |block, give| {
    let pairs = each!(pair in 4 => block.four_words(2 + 16 * pair));
    let words = pairs.as_flattened();
    let indices = each!(group in 8 => GRID.indices(words[2 * group], Words::all(0)));
    let signs = each!(group in 8 => packed_signs(words[2 * group + 1]));
    let unit = block.word(0).f16() * 0.125;
    for group in 0..8 {
        let values = GRID.by_eights(&indices[group], signs[group]);
        give(Group::new(values, GRID.factors(unit, words[2 * group + 1] >> 28)));
    }
});
