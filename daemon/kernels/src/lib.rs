//! CPU kernels for experts, dense matrices and attention, straight from the file's layout.
//!
//! One pass does gate, up, the activation and down for all of a layer's experts on the host.
//! Activations meet quantised weights as 8-bit values in groups of 32. A row's result is the same
//! whatever else is in the batch, and on any number of threads.

#![allow(unsafe_code)]
// On a CPU without kernels, nothing instantiates them.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

mod activation;
mod assignments;
mod attention;
mod delta_net;
mod formats;
mod fused;
mod heads;
mod input;
mod layer;
mod matmul;
mod product;
mod rows;
mod simd;
mod team;

pub use activation::{Activation, ActivationValue};
pub use assignments::Assignment;
pub use attention::{Attention, KvCache};
pub use delta_net::DeltaNet;
pub use formats::Format;
pub use heads::Heads;
pub use layer::{ExpertLayer, Projection};
pub use simd::Instructions;

use assignments::Assignments;
use attention::Attend;
use delta_net::Advance;
use fused::{Experts, Pass, Product};
use input::{Input, TakeInput};
use rows::{Buffer, GROUP};
use team::{Shared, ThreadQueues};

/// Keeps its buffers from call to call.
#[derive(Debug)]
pub struct Kernels {
    instructions: Instructions,
    threads: usize,
    input: Input,
    hidden: Buffer,
    assignments: Assignments,
    /// For gate and up, and for down.
    queues: [ThreadQueues; 2],
    attention: attention::Buffers,
}

impl Kernels {
    pub fn new(instructions: Instructions, threads: usize) -> Self {
        let threads = threads.max(1);
        Self {
            instructions,
            threads,
            input: Input::default(),
            hidden: Buffer::default(),
            assignments: Assignments::default(),
            queues: [ThreadQueues::new(threads), ThreadQueues::new(threads)],
            attention: attention::Buffers::default(),
        }
    }

    fn take(&mut self, from: Heads<f32>, formats: [Format; 2]) {
        let (to, threads) = (&mut self.input, self.threads);
        self.instructions.run(TakeInput {
            from,
            formats,
            to,
            threads,
        });
    }

    /// Takes in the rows that [`Self::run`] applies this layer to next. The output may then
    /// overwrite them.
    pub fn take_input(&mut self, layer: &ExpertLayer, input: &[f32]) {
        let formats = [layer.up.format, layer.gate.unwrap_or(layer.up).format];
        self.take(Heads::rows(input, layer.up.columns), formats);
    }

    /// Computes these rows of `output`, given in rising order. Other rows are left as they are.
    ///
    /// # Panics
    /// If the input was taken for another layer, or a row or an expert does not exist.
    pub fn run(
        &mut self,
        layer: &ExpertLayer,
        assignments: impl Iterator<Item = Assignment>,
        output: &mut [f32],
    ) {
        assert!(layer.is_supported());
        self.assignments
            .set(assignments, self.input.rows, output.len() / layer.down.rows);
        self.run_assignments(layer, output);
    }

    /// Kept out of the generic [`Self::run`], or each caller would compile the kernels again.
    #[inline(never)]
    fn run_assignments(&mut self, layer: &ExpertLayer, output: &mut [f32]) {
        let pass = Pass {
            input: &mut self.input,
            assignments: &self.assignments,
            queues: &mut self.queues,
            output,
        };
        self.instructions
            .run(Experts(pass, layer, &mut self.hidden));
    }

    /// Multiplies each row of the input by its head's matrix, and gives the results head after
    /// head. With fewer matrices than heads, each serves an equal run of them.
    ///
    /// # Panics
    /// If the sizes disagree.
    pub fn multiply(&mut self, matrices: &Projection, input: Heads<f32>, output: &mut [f32]) {
        assert!(matrices.is_supported());
        self.take(input, [matrices.format; 2]);
        let rows = self.input.rows;
        let rows_per_matrix =
            rows / (matrices.weights.len() / (matrices.rows * matrices.row_bytes()));
        let assignments = (0..rows).map(|row| Assignment {
            expert: row / rows_per_matrix,
            input: row,
            output: row,
        });
        self.assignments
            .set(assignments, rows, output.len() / matrices.rows);
        let pass = Pass {
            input: &mut self.input,
            assignments: &self.assignments,
            queues: &mut self.queues,
            output,
        };
        self.instructions.run(Product(pass, matrices));
    }

    /// Gives a row for each head of each query's position, one position after another.
    ///
    /// # Panics
    /// If the sizes disagree, or the cache is not of one of [`KvCache::FORMATS`].
    pub fn attend(&mut self, attention: &Attention, output: &mut [f32]) {
        let (threads, buffers) = (self.threads, &mut self.attention);
        self.instructions.run(Attend {
            attention,
            threads,
            buffers,
            output,
        });
    }

    /// Gives a row for each head of each token, one token after another, and the state after them.
    ///
    /// # Panics
    /// If the sizes disagree, or the width is not supported.
    pub fn advance(&self, net: &DeltaNet, output: &mut [f32], state: &mut [f32]) {
        let threads = self.threads;
        self.instructions.run(Advance {
            net,
            threads,
            output,
            state,
        });
    }

    /// Multiplies each of `rows` by its own factor, in place.
    pub fn scale_rows(&self, rows: &mut [f32], factors: &[f32]) {
        let values = rows.len();
        let width = values.checked_div(factors.len()).unwrap_or(0);
        let (rows, items) = (Shared(rows.as_mut_ptr()), factors.len().div_ceil(GROUP));
        team::for_each(self.threads, values, items, |item| {
            for (row, factor) in factors.iter().enumerate().skip(item * GROUP).take(GROUP) {
                // SAFETY: the row lies within `rows`, and is this item's alone.
                let row = unsafe { std::slice::from_raw_parts_mut(rows.at(row * width), width) };
                row.iter_mut().for_each(|value| *value *= factor);
            }
        });
    }
}
