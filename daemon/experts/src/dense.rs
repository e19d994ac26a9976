//! The heavy operations of dense layers on the host, which berth's kernels take over as well.

use berth_ggml::sys;
use berth_kernels::{Attention, Heads, Kernels, Projection};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::recipe::format;
use crate::tensor::Tensor;

/// A node of the engine's graph that berth has a kernel for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    /// A weight times activations. The weight then needs no repacked copy.
    Product(Tensor),
    Attention(Tensor),
    /// Each row times a factor of its own, as the router weighs the experts. ggml takes these
    /// one value at a time.
    RowFactors(Tensor),
}

/// Up to this many bytes, an operation is done before a team of threads has met.
const LIGHT_BYTES: usize = 128 << 10;

/// Whether one of ggml's own operations is small enough to run on one thread. Between the
/// products of a decode step these would otherwise cost a barrier each, and a trip through the
/// scheduler.
pub(crate) fn is_light(node: Tensor) -> bool {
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

/// Whether it has memory on the host, in the plain layout, which is used for `usage` if given.
fn on_host(tensor: Tensor, usage: Option<sys::ggml_backend_buffer_usage>) -> bool {
    // SAFETY: a tensor's buffer is null or live, and a live buffer has a live type.
    unsafe {
        tensor.buffer().as_ref().is_some_and(|buffer| {
            sys::ggml_backend_buft_is_host(buffer.buft)
                && usage.is_none_or(|usage| buffer.usage == usage)
        })
    }
}

fn is_product(matrix: Tensor, input: Tensor) -> bool {
    (matrix.op() == sys::GGML_OP_NONE
        && on_host(matrix, Some(sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS)))
        && (format(matrix.kind()).is_some() && matrix.size(2) * matrix.size(3) == 1)
        && input.is_dense_f32()
}

fn has_row_factors(rows: Tensor, factors: Tensor) -> bool {
    (rows.is_dense_f32() && factors.is_dense_f32() && rows.size(0) > 1 && factors.size(0) == 1)
        && (1..4).all(|dimension| rows.size(dimension) == factors.size(dimension))
}

/// The plain kind: a 16-bit cache, one mask for all heads, and no position bias or soft cap.
fn is_plain_attention(node: Tensor) -> bool {
    let [
        Some(queries),
        Some(keys),
        Some(values),
        Some(mask),
        sinks,
        None,
    ] = [0, 1, 2, 3, 4, 5].map(|index| node.source(index))
    else {
        return false;
    };
    let has_rows = |tensor: Tensor, kind, bytes| {
        tensor.kind() == kind && tensor.stride(0) == bytes && tensor.size(3) == 1
    };
    let [_scale, position_bias, soft_cap, ..] = node.info().op_params;
    (position_bias == 0 && soft_cap == 0 && on_host(keys, None) && on_host(values, None))
        && has_rows(queries, sys::GGML_TYPE_F32, 4)
        && [keys, values, mask]
            .into_iter()
            .all(|tensor| has_rows(tensor, sys::GGML_TYPE_F16, 2))
        && [keys, values]
            .into_iter()
            .all(|tensor| tensor.size(0).is_multiple_of(8) && tensor.size(2) == keys.size(2))
        && (mask.size(2) == 1 && sinks.is_none_or(Tensor::is_dense_f32))
}

/// # Safety
/// As for [`Tensor::host_bytes`].
unsafe fn heads<'m, T: Pod>(tensor: Tensor) -> Heads<'m, T> {
    Heads {
        // SAFETY: the caller's promise.
        data: cast_slice(unsafe { tensor.host_bytes() }),
        width: tensor.size(0),
        positions: tensor.size(1),
        count: tensor.size(2),
        position_stride: tensor.stride(1) / size_of::<T>(),
        head_stride: tensor.stride(2) / size_of::<T>(),
    }
}

impl Operation {
    pub(crate) fn of(node: Tensor) -> Option<Self> {
        let operation = match node.op() {
            sys::GGML_OP_MUL_MAT if is_product(node.source(0)?, node.source(1)?) => {
                Self::Product(node)
            }
            sys::GGML_OP_FLASH_ATTN_EXT if is_plain_attention(node) => Self::Attention(node),
            sys::GGML_OP_MUL if has_row_factors(node.source(0)?, node.source(1)?) => {
                Self::RowFactors(node)
            }
            _ => return None,
        };
        node.is_dense_f32().then_some(operation)
    }

    /// # Safety
    /// The scheduler has given this node to the accelerator, and is running its graph.
    pub(crate) unsafe fn run(self, kernels: &mut Kernels) {
        let (Self::Product(node) | Self::Attention(node) | Self::RowFactors(node)) = self;
        if !node.is_wanted() {
            return;
        }
        let source = |index| node.source(index).expect("it was checked");
        // SAFETY: the accelerator's tensors all lie on the host, and a result shares no memory with
        // a source, unless it is wholly in the place of the rows that it scales.
        unsafe {
            let output = cast_slice_mut(node.host_bytes_mut());
            match self {
                Self::Product(_) => {
                    let matrix = Projection {
                        format: format(source(0).kind()).expect("it was checked"),
                        weights: source(0).host_bytes(),
                        columns: source(0).size(0),
                        rows: source(0).size(1),
                        first_row: 0,
                        biases: None,
                        scales: None,
                    };
                    kernels.take_input(&matrix, cast_slice(source(1).host_bytes()));
                    kernels.multiply(&matrix, output);
                }
                Self::Attention(_) => {
                    let attention = Attention {
                        queries: heads(source(0)),
                        keys: heads(source(1)),
                        values: heads(source(2)),
                        mask: cast_slice(source(3).host_bytes()),
                        mask_stride: source(3).stride(1) / size_of::<u16>(),
                        scale: f32::from_bits(node.info().op_params[0] as u32),
                        sinks: node.source(4).map(|sinks| cast_slice(sinks.host_bytes())),
                    };
                    kernels.attend(&attention, output);
                }
                Self::RowFactors(_) => {
                    if source(0).address() != node.address() {
                        output.copy_from_slice(cast_slice(source(0).host_bytes()));
                    }
                    kernels.scale_rows(output, cast_slice(source(1).host_bytes()));
                }
            }
        }
    }
}
