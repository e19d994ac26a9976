//! IQ3_S: a 16-bit scale, the low eight bits of an index for each four values, their ninth bits,
//! the signs, and a 4-bit scale for each group.

use super::codebook::Codebook;
use super::tables::IQ3S_GRID;
use super::unpack::{Bits, Group, quantized};
use crate::simd::each;

static GRID: Codebook<512> = Codebook::of_fours(&IQ3S_GRID);

quantized!(Iq3S: 256 values in 110 bytes, Bits<4>, |block, give| {
    let tops = block.four_words(66);
    let pairs = each!(pair in 4 => {
        let words = block.four_words(2 + 16 * pair);
        each!(half in 4 => GRID.indices(words[half], tops[pair / 2].spread(pair % 2 * 4 + half)))
    });
    let indices = pairs.as_flattened().as_chunks().0;
    let (unit, mut scales, signs) = (block.word(0).f16(), block.word(106), block.eight_words(74));
    for group in 0..8 {
        let values = GRID.by_fours(&indices[group], signs[group]);
        give(Group::new(values, GRID.factors(unit, scales & 15)));
        scales = scales >> 4;
    }
});
