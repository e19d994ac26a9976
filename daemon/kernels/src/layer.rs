//! What the kernels are told about a layer's experts.

use crate::Activation;

/// The weight types that have a kernel, under ggml's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Q4K,
    Q5K,
    Q6K,
    Q8_0,
    Mxfp4,
}

impl Format {
    pub const ALL: [Self; 5] = [Self::Q4K, Self::Q5K, Self::Q6K, Self::Q8_0, Self::Mxfp4];

    /// The values and the bytes of one of the file's blocks.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Q8_0 => (32, 34),
            Self::Mxfp4 => (32, 17),
        }
    }

    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block().0 * self.block().1
    }
}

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

impl Projection<'_> {
    /// Whether its rows are whole blocks.
    pub fn is_supported(&self) -> bool {
        self.columns > 0 && self.columns.is_multiple_of(self.format.block().0)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    /// `count` of the projection's rows, from `first`.
    pub(crate) fn slice(&self, expert: usize, first: usize, count: usize) -> &[u8] {
        &self.weights[(expert * self.rows + self.first_row + first) * self.row_bytes()..]
            [..count * self.row_bytes()]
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
pub struct Layer<'w> {
    pub gate: Projection<'w>,
    pub up: Projection<'w>,
    pub activation: Activation,
    pub down: Projection<'w>,
}

impl Layer<'_> {
    /// Whether the kernels can run it. Gate and up share one quantised input, whose order
    /// depends on the format.
    pub fn is_supported(&self) -> bool {
        let has_hidden_rows =
            |matrix: &Projection| matrix.first_row + self.down.columns <= matrix.rows;
        (self.gate.format, self.gate.columns) == (self.up.format, self.up.columns)
            && self.gate.is_supported()
            && self.down.is_supported()
            && [&self.gate, &self.up].into_iter().all(has_hidden_rows)
            && self.down.first_row == 0
    }
}
