//! The dense layers' matrix products on the host, which berth's kernels take over as well.
//!
//! They then need no repacked copy either.

use berth_ggml::sys;
use berth_kernels::{Kernels, Projection};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::recipe::format;
use crate::tensor::Tensor;

/// A weight times activations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    matrix: Tensor,
    input: Tensor,
    output: Tensor,
}

impl Product {
    /// `None` for any other node, and for a weight that ggml has repacked or that has no kernel here.
    pub(crate) fn of(output: Tensor) -> Option<Self> {
        if output.op() != sys::GGML_OP_MUL_MAT {
            return None;
        }
        let (matrix, input) = output.source(0).zip(output.source(1))?;
        // SAFETY: a tensor's buffer is null or live.
        let on_host = unsafe { matrix.buffer().as_ref() }.is_some_and(|buffer| {
            // SAFETY: a live buffer has a live type.
            let is_host = unsafe { sys::ggml_backend_buft_is_host(buffer.buft) };
            is_host && buffer.usage == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS
        });
        let plain = matrix.op() == sys::GGML_OP_NONE && matrix.size(2) * matrix.size(3) == 1;
        (on_host
            && plain
            && format(matrix.kind()).is_some()
            && input.is_dense_f32()
            && output.is_dense_f32())
        .then_some(Self {
            matrix,
            input,
            output,
        })
    }

    /// # Safety
    /// The scheduler has given this node to the accelerator, and is running its graph.
    pub(crate) unsafe fn run(&self, kernels: &mut Kernels) {
        if !self.output.is_wanted() {
            return;
        }
        // SAFETY: all three lie on the host. The input is let go before the output is taken.
        unsafe {
            let matrix = Projection {
                format: format(self.matrix.kind()).expect("it was checked"),
                weights: self.matrix.host_bytes(),
                columns: self.matrix.size(0),
                rows: self.matrix.size(1),
                first_row: 0,
                biases: None,
                scales: None,
            };
            kernels.take_input(&matrix, cast_slice(self.input.host_bytes()));
            kernels.multiply(&matrix, cast_slice_mut(self.output.host_bytes_mut()));
        }
    }
}
