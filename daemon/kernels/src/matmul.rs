//! One matrix of a pass, with its kernel and the rows that it multiplies.

use std::mem::MaybeUninit;

use crate::Projection;
use crate::assignments::{ExpertRow, Panel};
use crate::product::{Multiply, Products, TILE_ROWS, TILE_TOKENS, Weights};
use crate::rows::{GROUP, Rows};
use crate::simd::{Simd, each};
use crate::team::Shared;

pub(crate) struct Matmul<'a> {
    matrix: &'a Projection<'a>,
    row_bytes: usize,
    multiply: Multiply,
    input: Rows,
}

impl<'a> Matmul<'a> {
    pub(crate) fn new<S: Simd>(matrix: &'a Projection, input: Rows) -> Self {
        let (multiply, _) = matrix.format.product::<S>();
        Self {
            matrix,
            row_bytes: matrix.row_bytes(),
            multiply,
            input,
        }
    }

    /// The weights from this row on.
    #[inline(always)]
    fn weights(&self, ExpertRow { expert, row }: ExpertRow) -> &[u8] {
        let matrix = self.matrix;
        &matrix.weights[(expert * matrix.rows + matrix.first_row + row) * self.row_bytes..]
    }

    #[inline(always)]
    pub(crate) fn addresses(&self, [first, second]: [ExpertRow; 2]) -> [*const u8; 2] {
        [self.weights(first).as_ptr(), self.weights(second).as_ptr()]
    }

    /// The products of a panel's rows with these rows of the input. `then` is the weights to
    /// prefetch if the thread has no further panel.
    ///
    /// # Safety
    /// The input's rows exist, and are not written meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn project(
        &self,
        panel: &Panel,
        inputs: impl Iterator<Item = usize>,
        then: Option<[*const u8; 2]>,
        products: &mut [Products],
    ) {
        let mut tokens = [MaybeUninit::uninit(); TILE_TOKENS];
        let written = tokens.iter_mut().zip(inputs);
        let count = written
            .map(|(token, row)| token.write(self.input.at(row)))
            .count();

        let (expert, columns) = (panel.expert, self.matrix.columns);
        let next = panel.next.map(|next| self.addresses(next)).or(then);
        let mut weights = each!(strip in 2 => {
            let rows = &panel.groups[strip % panel.groups.len()];
            let from = self.weights(ExpertRow { expert, row: rows.start });
            let bytes = &from[..rows.len() * self.row_bytes];
            Weights { bytes, columns, next: next.map_or(bytes.as_ptr(), |next| next[strip]) }
        });
        let (padded, last) = (&mut Vec::new(), panel.groups.len() - 1);
        // Hardly any matrix ends within a tile, so a copy will do for those.
        if !panel.groups[last].len().is_multiple_of(TILE_ROWS) {
            padded.extend(weights[last].bytes);
            padded.resize(padded.len().next_multiple_of(TILE_ROWS * self.row_bytes), 0);
            weights[last].bytes = padded;
        }
        // SAFETY: the caller's promise. The input is in this kernel's form, and `count` tokens
        // were written.
        unsafe {
            (self.multiply)(
                &weights[..=last],
                tokens[..count].assume_init_ref(),
                products,
            )
        };

        if self.matrix.scales.is_some() || self.matrix.biases.is_some() {
            for (rows, products) in panel.by_group(products) {
                for products in products {
                    self.matrix
                        .finish(expert, rows.start, &mut products.0[..rows.len()]);
                }
            }
        }
    }

    /// Copies each assignment's products to its row of `output`.
    ///
    /// # Safety
    /// `output` has the assignments' rows, and these columns of them are this thread's alone.
    #[inline(always)]
    pub(crate) unsafe fn write_output(
        &self,
        panel: &Panel,
        products: &mut [Products],
        output: Shared<f32>,
    ) {
        for (rows, products) in panel.by_group(products) {
            for (assignment, products) in panel.assignments.iter().zip(products) {
                let to = output.at(assignment.output * self.matrix.rows + rows.start);
                // SAFETY: the caller's promise.
                unsafe {
                    match rows.len() {
                        GROUP => to.cast::<[f32; GROUP]>().write(products.0),
                        count => to.copy_from_nonoverlapping(products.0.as_ptr(), count),
                    }
                }
            }
        }
    }
}
