//! IQ3_XXS: a 16-bit scale, an index for each four values, and a word of signs and a 4-bit scale
//! for each group.

use super::codebook::{Codebook, packed_signs};
use super::tables::IQ3XXS_GRID;
use super::unpack::{Bits, Group, quantized};
use crate::simd::{Words, each};

static GRID: Codebook<256> = Codebook::of_fours(&IQ3XXS_GRID);

quantized!(Iq3Xxs: 256 values in 98 bytes, Bits<6>, |block, give| {
    let pairs = each!(pair in 4 => {
        let words = block.four_words(2 + 16 * pair);
        each!(half in 4 => GRID.indices(words[half], Words::all(0)))
    });
    let indices = pairs.as_flattened().as_chunks().0;
    let (unit, rests) = (block.word(0).f16() * 0.25, block.eight_words(66));
    let signs = each!(group in 8 => packed_signs(rests[group]));
    for group in 0..8 {
        let values = GRID.by_fours(&indices[group], signs[group]);
        give(Group::new(values, GRID.factors(unit, rests[group] >> 28)));
    }
});
