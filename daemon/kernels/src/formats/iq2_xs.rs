//! IQ2_XS: a 16-bit scale, a 9-bit index and seven signs for each eight values, and a 4-bit scale
//! for each half group.

use super::codebook::{Codebook, with_parity};
use super::tables::IQ2XS_GRID;
use super::unpack::{Bits, Group, quantized};
use crate::simd::{Indices, each};

static GRID: Codebook<512> = Codebook::of_eights(&IQ2XS_GRID);

quantized!(Iq2Xs: 256 values in 74 bytes, Bits<7, 2>, |block, give| {
    let pairs = each!(pair in 4 => block.four_words(2 + 16 * pair));
    let halves = pairs.as_flattened().as_chunks::<2>().0;
    // The first and third runs of eight, and the second and fourth.
    let runs = each!(group in 8 => {
        let [early, late] = halves[group];
        [(early & 0xffff) | (late << 16), (early >> 16) | (late & 0xffff_0000)]
    });
    let indices = each!(group in 8 => each!(odd in 2 => Indices::new(runs[group][odd])));
    let signs = each!(group in 8 => {
        let [even, odd] = runs[group];
        with_parity(((even >> 9) & 0x007f_007f) | ((odd >> 1) & 0x7f00_7f00))
    });
    let (unit, [_, _, scales @ ..]) = (block.word(0).f16() * 0.125, block.four_words(58));
    for group in 0..8 {
        let scales = scales[group / 4] >> (group % 4 * 8);
        give(Group {
            values: GRID.by_eights(&indices[group], signs[group]),
            factors: each!(half in 2 => GRID.factors(unit, (scales >> (4 * half)) & 15)),
        });
    }
});
