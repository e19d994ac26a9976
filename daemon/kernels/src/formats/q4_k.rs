//! Q4_K: two 16-bit floats, a 6-bit scale and minimum for each group, and 4-bit values. Each 32
//! bytes hold one group in their low halves, and the next in their high halves.

use super::unpack::{Bits, Block, Factors, Group, quantized};
use crate::simd::{Simd, Words, each};

/// The first 16 bytes. Its scales and minima are a byte each, in two words.
pub(super) struct Head<S: Simd> {
    units: Factors<S>,
    scales: [Words<S>; 2],
    minima: [Words<S>; 2],
}

impl<S: Simd> Head<S> {
    /// Those of groups 0 to 3 are the low six bits of two words' bytes. The others have their top
    /// two bits above those, and their low four in a third word.
    #[inline(always)]
    pub(super) fn of(block: Block<S>) -> Self {
        let [units, scales, minima, lows] = block.four_words(0);
        Self {
            units: Factors {
                scale: units.f16(),
                offset: (units >> 16).f16() * -1.0,
            },
            scales: [
                scales.fields(0, 6),
                lows.fields(0, 4) | scales.fields_at(6, 2, 4),
            ],
            minima: [
                minima.fields(0, 6),
                lows.fields(4, 4) | minima.fields_at(6, 2, 4),
            ],
        }
    }

    #[inline(always)]
    pub(super) fn factors(&self, group: usize) -> Factors<S> {
        Factors {
            scale: self.units.scale * self.scales[group / 4].byte(group % 4),
            offset: self.units.offset * self.minima[group / 4].byte(group % 4),
        }
    }
}

quantized!(Q4K: 256 values in 144 bytes, Bits<4>, |block, give| {
    let head = Head::of(block);
    each!(pair in 4 => {
        let words = block.eight_words(16 + 32 * pair);
        each!(half in 2 => {
            let values = each!(index in 8 => words[index].fields(4 * half, 4));
            give(Group::new(values, head.factors(2 * pair + half)));
        });
    });
});
