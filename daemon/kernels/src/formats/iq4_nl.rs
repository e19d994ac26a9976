//! IQ4_NL: a 16-bit scale, and 4-bit indices into a table of signed bytes.

use super::codebook::raised;
use super::tables::KVALUES_IQ4NL;
use super::unpack::{Bits, Block, Factors, Group, quantized};
use crate::simd::{Floats, Simd, each};

#[inline(always)]
pub(super) fn group<S: Simd>(block: Block<S>, at: usize, scale: Floats<S>) -> Group<S> {
    let codes = block.nibbles(at);
    let values = each!(index in 8 => codes[index].translate(const { raised(KVALUES_IQ4NL, 128) }));
    Group::new(values, Factors::around(128.0, scale))
}

quantized!(Iq4Nl: 32 values in 18 bytes, Bits<8>, |block, give| {
    give(group(block, 2, block.word(0).f16()));
});
