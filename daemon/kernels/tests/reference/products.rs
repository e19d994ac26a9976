//! Plain matrices against float64.

use berth_kernels::{Format, Heads, Projection};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::{UNTOUCHED, blocks, every_set, floats, relative_error, widened};

/// Several matrices of one shape.
pub struct Matrix {
    pub format: Format,
    pub columns: usize,
    pub rows: usize,
    bytes: Vec<u8>,
    values: Vec<f64>,
    pub biases: Option<Vec<f32>>,
    pub scales: Option<Vec<f32>>,
}

impl Matrix {
    fn of(format: Format, columns: usize, rows: usize, bytes: Vec<u8>) -> Self {
        let values = blocks::values(format, &bytes);
        Self {
            format,
            columns,
            rows,
            bytes,
            values,
            biases: None,
            scales: None,
        }
    }

    pub fn random(
        format: Format,
        [columns, rows, count]: [usize; 3],
        random: &mut SmallRng,
    ) -> Self {
        let bytes = blocks::random(
            format,
            count * rows * columns,
            2.0 / (columns as f32).sqrt(),
            random,
        );
        Self::of(format, columns, rows, bytes)
    }

    pub fn projection(&self, first_row: usize) -> Projection<'_> {
        Projection {
            first_row,
            biases: self.biases.as_deref(),
            scales: self.scales.as_deref(),
            ..Projection::plain(self.format, &self.bytes, self.columns, self.rows)
        }
    }

    pub fn times(&self, index: usize, input: &[f64]) -> Vec<f64> {
        let row = |row: usize| {
            let weights = self.values[row * self.columns..].iter();
            let product: f64 = weights
                .zip(input)
                .map(|(weight, value)| weight * value)
                .sum();
            let scale = self.scales.as_ref().map_or(1.0, |scales| scales[index]);
            product * f64::from(scale)
                + f64::from(self.biases.as_ref().map_or(0.0, |biases| biases[row]))
        };
        (index * self.rows..(index + 1) * self.rows)
            .map(row)
            .collect()
    }

    /// Activations as they meet these weights.
    pub fn rounded(&self, values: &[f64]) -> Vec<f64> {
        let group = |group: &[f64]| {
            let step = group
                .iter()
                .fold(f64::MIN_POSITIVE, |peak, value| peak.max(value.abs()))
                / 127.0;
            group
                .iter()
                .map(|value| (value / step).round() * step)
                .collect::<Vec<_>>()
        };
        match self.format.block().0 {
            1 => values.to_vec(),
            _ => values.chunks(32).flat_map(group).collect(),
        }
    }

    /// Checks its product with rows that lie position after position.
    fn check(&self, input: &[f32], heads: usize) {
        // Already on the 8-bit steps, so that no value can be tipped to the other side of one.
        let input: Vec<f32> = self
            .rounded(&widened(input))
            .iter()
            .map(|&value| value as f32)
            .collect();
        let rows: Vec<_> = input.chunks(self.columns).map(widened).collect();
        let sharing = heads * self.rows * self.columns / self.values.len();
        let of_head = |head: usize| {
            rows.iter()
                .skip(head)
                .step_by(heads)
                .flat_map(move |row| self.times(head / sharing, row))
        };
        let reference: Vec<f64> = (0..heads).flat_map(of_head).collect();
        let input = Heads {
            count: heads,
            head_stride: self.columns,
            width: self.columns,
            ..Heads::rows(&input, heads * self.columns)
        };
        for (name, mut kernels) in every_set(2) {
            let mut output = vec![UNTOUCHED; reference.len()];
            kernels.multiply(&self.projection(0), input, &mut output);
            let error = relative_error(&output, &reference);
            assert!(
                error < 1e-5,
                "{name} {:?}, {} rows of input: {error}",
                self.format,
                rows.len()
            );
        }
    }
}

#[test]
fn a_plain_matrix_agrees_with_float64() {
    let random = &mut SmallRng::seed_from_u64(1);
    for &format in Format::ALL {
        // Longer than a tile, and where the format allows, no whole number of vectors or tiles.
        let columns = 1101usize.next_multiple_of(format.block().0);
        let matrix = Matrix::random(format, [columns, 45, 1], random);
        for tokens in [1, 2, 3, 4, 5, 9] {
            matrix.check(&floats(tokens * columns, -2.0..2.0, random), 1);
        }
        let columns = format.block().0.max(5);
        // Enough rows for two strips, of which the second is the shorter and ends within a vector.
        let matrix = Matrix::random(format, [columns, 595, 1], random);
        for tokens in [1, 2, 7] {
            matrix.check(&floats(tokens * columns, -2.0..2.0, random), 1);
        }
        Matrix::random(format, [columns, 3, 1], random)
            .check(&floats(131 * columns, -2.0..2.0, random), 1);
    }
}

#[test]
fn each_head_meets_its_own_matrix() {
    let random = &mut SmallRng::seed_from_u64(3);
    for (matrices, tokens) in [(6, 1), (6, 5), (3, 2)] {
        Matrix::random(Format::Q8_0, [64, 20, matrices], random)
            .check(&floats(tokens * 6 * 64, -2.0..2.0, random), 6);
    }
}

#[test]
fn the_largest_values_do_not_overflow() {
    let random = &mut SmallRng::seed_from_u64(4);
    for &format in Format::ALL.iter().filter(|format| format.block().0 > 1) {
        // A row for each byte, which reaches each type's extremes.
        let (columns, length) = format.block();
        let mut bytes: Vec<u8> = (0..=255).flat_map(|byte| vec![byte; length]).collect();
        bytes
            .chunks_mut(length)
            .for_each(|block| blocks::scale(format, block, 0.01, random));
        let matrix = Matrix::of(format, columns, 256, bytes);
        // Beside 127, a value of 120 has the largest halves.
        for (size, tokens) in [(127.0, 1), (-127.0, 3), (120.0, 3), (-120.0, 1)] {
            let value = |index: usize| {
                if index.is_multiple_of(32) {
                    127f32.copysign(size)
                } else {
                    size
                }
            };
            matrix.check(&(0..tokens * columns).map(value).collect::<Vec<_>>(), 1);
        }
    }
}

#[test]
fn each_row_gets_its_own_factor() {
    let random = &mut SmallRng::seed_from_u64(2);
    for (_, kernels) in every_set(2) {
        for count in [0, 3, 70, 3000] {
            let (mut rows, factors) = (
                floats(count * 13, -1.0..1.0, random),
                floats(count, 0.0..1.0, random),
            );
            let expected: Vec<f32> = rows
                .iter()
                .enumerate()
                .map(|(index, value)| value * factors[index / 13])
                .collect();
            kernels.scale_rows(&mut rows, &factors);
            assert_eq!(rows, expected);
        }
    }
}
