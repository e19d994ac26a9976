//! Which nodes the host back end takes from ggml's CPU back end.

use berth_ggml::{Tensor, sys};

use crate::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claims {
    Nothing,
    /// Products and attention. The rest could as well be another device's, next to a layer on the host.
    Heavy,
    /// Also all that lies between those, where no other device might want it.
    All,
}

impl Claims {
    pub fn includes(self, node: Tensor) -> bool {
        match (self, Operation::of(node)) {
            (Self::Nothing, _) => false,
            (_, Some(Operation::MulMat(_) | Operation::Attention(_))) => true,
            (_, operation) => self == Self::All && (operation.is_some() || is_light(node)),
        }
    }
}

/// Up to this many bytes, an operation is done before the threads have all started.
const LIGHT_BYTES: usize = 128 << 10;

/// Whether one of ggml's own operations is small enough to run on one thread. Between the
/// products of a decode step these would otherwise cost a barrier each, and a trip through
/// ggml's scheduler.
fn is_light(node: Tensor) -> bool {
    let small = |tensor: Tensor| tensor.bytes() <= LIGHT_BYTES;
    match node.op() {
        sys::GGML_OP_SET_ROWS => node.source(0).is_some_and(small),
        sys::GGML_OP_MUL_MAT => {
            small(node)
                && node
                    .sources()
                    .all(|source| small(source) && source.is_dense_f32())
        }
        sys::GGML_OP_ADD
        | sys::GGML_OP_MUL
        | sys::GGML_OP_DIV
        | sys::GGML_OP_SCALE
        | sys::GGML_OP_CLAMP
        | sys::GGML_OP_RMS_NORM
        | sys::GGML_OP_ROPE
        | sys::GGML_OP_GLU
        | sys::GGML_OP_UNARY
        | sys::GGML_OP_SOFT_MAX
        | sys::GGML_OP_ARGSORT
        | sys::GGML_OP_SUM_ROWS
        | sys::GGML_OP_GET_ROWS => small(node) && node.sources().all(small),
        _ => false,
    }
}
