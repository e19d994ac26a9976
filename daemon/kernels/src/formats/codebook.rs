//! The i-quants' tables, in the form that unpacks fastest.
//!
//! An index names four or eight magnitudes in a grid, and each has a sign bit of its own. A grid
//! has at most eight different magnitudes, so a codebook keeps their ranks: eight fit a word, and
//! a rank with its sign selects the value from sixteen bytes.

use super::unpack::Factors;
use crate::simd::{Floats, Indices, Simd, Words, each};

/// A table of signed values, as unsigned ones around `zero`.
pub(super) const fn raised(values: [i8; 16], zero: u8) -> [u8; 16] {
    let (mut table, mut index) = ([0; 16], 0);
    while index < 16 {
        table[index] = zero.strict_add_signed(values[index]);
        index += 1;
    }
    table
}

pub(super) struct Codebook<const N: usize> {
    /// The low nibbles rank an entry's first four magnitudes, and the high ones its last four.
    pub ranks: [u32; N],
    /// By rank, and again for negative weights. A weight is `step * value - largest`.
    values: [u8; 16],
    step: u8,
    largest: u8,
}

impl<const N: usize> Codebook<N> {
    pub(super) const fn of_fours(grid: &[u32; N]) -> Self {
        let (mut wide, mut index) = ([0; N], 0);
        while index < N {
            wide[index] = grid[index] as u64;
            index += 1;
        }
        Self::new(&wide, 4)
    }

    pub(super) const fn of_eights(grid: &[u64; N]) -> Self {
        Self::new(grid, 8)
    }

    const fn new(grid: &[u64; N], width: usize) -> Self {
        // A bit for each magnitude that occurs.
        let (mut magnitudes, mut cell) = (0u64, 0);
        while cell < N * width {
            magnitudes |= 1 << grid[cell / width].to_le_bytes()[cell % width];
            cell += 1;
        }
        assert!(magnitudes.count_ones() <= 8);
        // Where all are odd or all are even, half the range will do.
        const EVEN: u64 = 0x5555_5555_5555_5555;
        let step = if magnitudes & EVEN == 0 || magnitudes & !EVEN == 0 {
            2
        } else {
            1
        };
        let largest = magnitudes.ilog2() as u8;

        let (mut ranks, mut values, mut cell) = ([0; N], [0; 16], 0);
        while cell < N * width {
            let (entry, place) = (cell / width, cell % width);
            let magnitude = grid[entry].to_le_bytes()[place];
            let rank = (magnitudes & ((1 << magnitude) - 1)).count_ones();
            ranks[entry] |= rank << (place % 4 * 8 + place / 4 * 4);
            values[rank as usize] = (largest + magnitude) / step;
            values[rank as usize + 8] = (largest - magnitude) / step;
            cell += 1;
        }
        Self {
            ranks,
            values,
            step,
            largest,
        }
    }

    /// A group's values. Each index names eight, and `indices` has the even ones and the odd ones.
    #[inline(always)]
    pub(super) fn by_eights<S: Simd>(
        &self,
        indices: &[Indices<S, N>; 2],
        signs: Words<S>,
    ) -> [Words<S>; 8] {
        let values = each!(odd in 2 => {
            let entries = indices[odd].look_up(&self.ranks);
            each!(index in 4 => {
                let ranks = entries[index / 2].fields(index % 2 * 4, 4);
                self.signed(ranks, signs, index / 2 * 4 + odd * 2 + index % 2)
            })
        });
        each!(index in 8 => values[index / 2 % 2][index / 4 * 2 + index % 2])
    }

    /// The same where each index names four, for each half of the group.
    #[inline(always)]
    pub(super) fn by_fours<S: Simd>(
        &self,
        indices: &[[Indices<S, N>; 2]; 2],
        signs: Words<S>,
    ) -> [Words<S>; 8] {
        let values = each!(half in 2 => each!(odd in 2 => {
            let entries = indices[half][odd].look_up(&self.ranks);
            each!(index in 2 => self.signed(entries[index], signs, 4 * half + 2 * index + odd))
        }));
        each!(index in 8 => values[index / 4][index % 2][index / 2 % 2])
    }

    /// One of a group's vectors, from a rank in each byte and the group's 32 signs. It is made at
    /// once, so that this arithmetic fills the waits of the next look-ups.
    #[inline(always)]
    fn signed<S: Simd>(&self, ranks: Words<S>, signs: Words<S>, vector: usize) -> Words<S> {
        Words(S::settle(
            (ranks | (signs.spread(vector) & 0x0808_0808))
                .translate(self.values)
                .0,
        ))
    }

    /// A word's four bytes as indices, with those of `tops` above them.
    #[inline(always)]
    pub(super) fn indices<S: Simd>(&self, bytes: Words<S>, tops: Words<S>) -> [Indices<S, N>; 2] {
        let even = (bytes & 0x00ff_00ff) | ((tops << 8) & 0xff00_ff00);
        [
            Indices::new(even),
            Indices::new(((bytes >> 8) & 0x00ff_00ff) | (tops & 0xff00_ff00)),
        ]
    }

    /// All i-quants of two or three bits scale a grid by `unit * (2 * scale + 1)`.
    #[inline(always)]
    pub(super) fn factors<S: Simd>(&self, unit: Floats<S>, scale: Words<S>) -> Factors<S> {
        let step = f32::from(self.step);
        let scale = scale.floats().mul_add(unit * (2.0 * step), unit * step);
        Factors::around(f32::from(self.largest) / step, scale)
    }
}

/// Adds the eighth sign to the seven in each byte: the number of negative weights is even.
#[inline(always)]
pub(super) fn with_parity<S: Simd>(signs: Words<S>) -> Words<S> {
    const ODD: [u8; 16] = [
        0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0,
    ];
    signs | (signs ^ (signs >> 4)).fields(0, 4).translate(ODD)
}

/// The signs of a word that starts with four runs of seven.
#[inline(always)]
pub(super) fn packed_signs<S: Simd>(word: Words<S>) -> Words<S> {
    let pairs = (word & 0x3fff) | ((word << 2) & 0x3fff_0000);
    with_parity((pairs & 0x007f_007f) | ((pairs << 1) & 0x7f00_7f00))
}
