//! Which keys each token sees. The cache holds other sequences' keys too, and unused cells.

use std::ops::Range;

use super::Attention;
use crate::simd::{Simd, compiled};
use crate::team::{self, Shared};

pub(super) const HIDDEN: u16 = 0xfc00;

#[inline(always)]
pub(super) fn bias(bits: u16) -> f32 {
    if bits == 0 {
        0.0
    } else {
        half::f16::from_bits(bits).to_f32()
    }
}

/// A bit for each of 64 keys.
#[derive(Clone, Copy, Debug, Default)]
struct KeyBits {
    seen: u64,
    /// Those that are seen with no bias.
    plain: u64,
}

#[derive(Debug, Default)]
pub(super) struct Mask {
    /// A row for each token.
    keys: Vec<KeyBits>,
    stride: usize,
}

impl Mask {
    pub(super) fn read<S: Simd>(&mut self, attention: &Attention, threads: usize) {
        let (tokens, positions) = (attention.queries.positions, attention.keys.heads.positions);
        self.stride = positions.div_ceil(64);
        self.keys.resize(tokens * self.stride, KeyBits::default());
        let (rows, stride) = (Shared(self.keys.as_mut_ptr()), self.stride);
        team::for_each(threads, tokens * positions / 8, tokens, |token| {
            // SAFETY: the row exists, and is this item's alone.
            let row = unsafe { std::slice::from_raw_parts_mut(rows.at(token * stride), stride) };
            compiled!(
                S,
                for (keys, biases) in row.iter_mut().zip(attention.biases(token).chunks(64)) {
                    let mut whole = [HIDDEN; 64];
                    let biases = biases.first_chunk::<64>().unwrap_or_else(|| {
                        whole[..biases.len()].copy_from_slice(biases);
                        &whole
                    });
                    *keys = KeyBits {
                        seen: !S::equal_halves(biases, HIDDEN),
                        plain: S::equal_halves(biases, 0),
                    };
                }
            )
        });
    }

    fn row(&self, token: usize) -> &[KeyBits] {
        &self.keys[token * self.stride..][..self.stride]
    }

    /// Whether a token sees a key that the one before it sees, as within one sequence.
    pub(super) fn follows(&self, token: usize) -> bool {
        let mut both = self.row(token - 1).iter().zip(self.row(token));
        both.any(|(earlier, later)| earlier.seen & later.seen != 0)
    }

    /// Lists the keys that any of the tokens sees. Those come first that all see with no bias, and
    /// their number is returned.
    pub(super) fn list(&self, tokens: Range<usize>, positions: &mut Vec<u32>) -> usize {
        let mut all = self.row(tokens.start).to_vec();
        for token in tokens.skip(1) {
            for (all, own) in all.iter_mut().zip(self.row(token)) {
                *all = KeyBits {
                    seen: all.seen | own.seen,
                    plain: all.plain & own.plain,
                };
            }
        }
        positions.clear();
        let mut add = |bits: fn(&KeyBits) -> u64| {
            for (first, mut bits) in (0..).step_by(64).zip(all.iter().map(bits)) {
                while bits != 0 {
                    let start = bits.trailing_zeros();
                    let end = start + (bits >> start).trailing_ones();
                    positions.extend(first + start..first + end);
                    bits &= u64::MAX.unbounded_shl(end);
                }
            }
            positions.len()
        };
        let plain = add(|keys| keys.plain);
        add(|keys| keys.seen & !keys.plain);
        plain
    }
}
