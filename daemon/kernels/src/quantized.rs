//! Activations as 8-bit values, in the order in which a format's weights unpack most cheaply.
//!
//! A block is 256 values in 8 groups of 32, kept as two sets of four vectors. Each set has four
//! groups. Within a set's vectors, each 32-bit lane keeps to one half of one group, so products
//! add up down the vectors and are scaled only once:
//!
//! ```text
//! lane      0    1    2    3  |  4    5    6    7
//! group     a    b    c    d  |  a    b    c    d
//! values  4v..4v+4 of each    |  16+4v..20+4v of each      in vector v of the set
//! ```

use crate::Format;

pub(crate) const GROUP: usize = 32;
pub(crate) const BLOCK: usize = 256;

/// Adding this to a small float leaves the nearest integer in its lowest bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub(crate) struct Block {
    /// By set, vector and lane.
    pub values: [[[[i8; 4]; 8]; 4]; 2],
    /// A format with a scale for each half group has both, one for each set's lanes. Any other
    /// has only the first, with a lane for each group: the first set's, then the second's.
    pub factors: [Factors; 2],
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Factors {
    pub scales: [f32; 8],
    /// Of the scaled values, which the weights' offsets multiply.
    pub sums: [f32; 8],
}

impl Format {
    /// For each group of a block, its place among the two sets' groups.
    const fn places(self) -> [usize; 8] {
        match self {
            // The first set is what the low halves of the weights' bytes hold.
            Self::Q4K | Self::Q5K => [0, 4, 1, 5, 2, 6, 3, 7],
            Self::Q6K => [0, 1, 4, 5, 2, 3, 6, 7],
            Self::Q8_0 | Self::Mxfp4 => [0, 1, 2, 3, 4, 5, 6, 7],
        }
    }

    pub(crate) const fn scales_half_groups(self) -> bool {
        matches!(self, Self::Q6K)
    }

    /// A factor that unpacking leaves out of the weights' scales and offsets, as it is free here.
    const fn unit(self) -> f32 {
        match self {
            Self::Q4K | Self::Q5K => 1.0 / 16.0,
            Self::Mxfp4 => 0.5,
            Self::Q6K | Self::Q8_0 => 1.0,
        }
    }
}

/// Quantises group number `index` of a row. Threads may fill different groups of one block.
///
/// # Safety
/// `row` points to enough blocks, and nothing else reads or writes this group meanwhile.
#[inline(always)]
pub(crate) unsafe fn store_group(
    row: *mut Block,
    index: usize,
    format: Format,
    values: &[f32; GROUP],
) {
    // As integers, so that a NaN is the largest and spoils the result, as it should.
    let peak = f32::from_bits(
        values
            .iter()
            .fold(0, |peak, value| peak.max(value.abs().to_bits())),
    );
    let inverse = if peak > 1e-35 { 127.0 / peak } else { 0.0 };
    let mut rounded = [0; GROUP];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = value
            .mul_add(inverse, ROUNDER)
            .to_bits()
            .wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    // Seeing the scattered stores below, the compiler would do all of this one value at a time.
    std::hint::black_box(&mut rounded);
    let mut bytes = [0; GROUP];
    for (byte, value) in bytes.iter_mut().zip(&rounded) {
        *byte = *value as i8;
    }
    std::hint::black_box(&mut bytes);
    let sum = |values: &[i32]| {
        values
            .iter()
            .fold(0i32, |sum, &value| sum.wrapping_add(value)) as f32
    };
    let (scale, sums) = (
        peak / 127.0 * format.unit(),
        [sum(&rounded[..16]), sum(&rounded[16..])],
    );

    let place = format.places()[index % 8];
    let (set, column) = (place / 4, place % 4);
    // SAFETY: the caller's promise. Each write is to this group's own lanes, and makes no reference.
    unsafe {
        let block = row.add(index / 8);
        for (number, four) in bytes.as_chunks::<4>().0.iter().enumerate() {
            (*block).values[set][number % 4][number / 4 * 4 + column] = *four;
        }
        if format.scales_half_groups() {
            for (half, sum) in sums.into_iter().enumerate() {
                (*block).factors[set].scales[half * 4 + column] = scale;
                (*block).factors[set].sums[half * 4 + column] = scale * sum;
            }
        } else {
            (*block).factors[0].scales[place] = scale;
            (*block).factors[0].sums[place] = scale * (sums[0] + sums[1]);
        }
    }
}

/// Zeroes the groups of a row's last block that lie past its `columns`.
///
/// # Safety
/// As for [`store_group`].
#[inline(always)]
pub(crate) unsafe fn pad(row: *mut Block, columns: usize, format: Format) {
    for index in columns / GROUP..columns.next_multiple_of(BLOCK) / GROUP {
        // SAFETY: the caller's promise.
        unsafe { store_group(row, index, format, &[0.0; GROUP]) };
    }
}
