//! What the kernels are told about a layer's experts.

use crate::{Activation, Format};

/// One matrix for each expert. Its product is scaled first and biased after.
#[derive(Clone, Copy, Debug)]
pub struct Projection<'w> {
    pub format: Format,
    /// Expert after expert, row after row.
    pub weights: &'w [u8],
    pub columns: usize,
    /// Of each expert in `weights`.
    pub rows: usize,
    /// Where this projection starts among those rows, as gate and up may share a tensor.
    pub first_row: usize,
    /// One for each row of each expert.
    pub biases: Option<&'w [f32]>,
    /// One for each expert.
    pub scales: Option<&'w [f32]>,
}

impl<'w> Projection<'w> {
    /// With no scales and no biases.
    pub fn plain(format: Format, weights: &'w [u8], columns: usize, rows: usize) -> Self {
        Self {
            format,
            weights,
            columns,
            rows,
            first_row: 0,
            biases: None,
            scales: None,
        }
    }

    /// Whether its rows are whole blocks.
    pub fn is_supported(&self) -> bool {
        self.columns > 0 && self.columns.is_multiple_of(self.format.block().0)
    }

    #[inline]
    pub(crate) fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    /// Scales and biases the products of the rows from `first`.
    #[inline(always)]
    pub(crate) fn finish(&self, expert: usize, first: usize, products: &mut [f32]) {
        if let Some(scales) = self.scales {
            let scale = scales[expert];
            products.iter_mut().for_each(|product| *product *= scale);
        }
        if let Some(biases) = self.biases {
            let biases = &biases[expert * self.rows + self.first_row + first..][..products.len()];
            products
                .iter_mut()
                .zip(biases)
                .for_each(|(product, bias)| *product += bias);
        }
    }
}

/// `down(activation(gate(input), up(input)))`
#[derive(Clone, Copy, Debug)]
pub struct ExpertLayer<'w> {
    /// Without one, the activation's gate is zero.
    pub gate: Option<Projection<'w>>,
    pub up: Projection<'w>,
    pub activation: &'w Activation,
    pub down: Projection<'w>,
}

impl ExpertLayer<'_> {
    /// Whether the kernels can run it.
    pub fn is_supported(&self) -> bool {
        let fits = |matrix: &Projection| {
            (matrix.is_supported() && matrix.columns == self.up.columns)
                && matrix.first_row + self.down.columns <= matrix.rows
        };
        (self.gate.iter().all(fits) && fits(&self.up))
            && (self.down.is_supported() && self.down.first_row == 0)
            && self.activation.is_supported()
    }
}
