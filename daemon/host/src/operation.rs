//! Recognises the nodes of the engine's graph that berth has a kernel for, and runs them.

use berth_ggml::{Tensor, sys};
use berth_kernels::{Attention, DeltaNet, Heads, Kernels, KvCache, Projection};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::format;

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// A weight times activations. The weight then needs no repacked copy.
    MulMat(Tensor),
    Attention(Tensor),
    DeltaNet(Tensor),
    /// Each row times a factor of its own, as the router weighs the experts. ggml takes these
    /// one value at a time.
    RowFactors(Tensor),
}

/// Rows of floats, however far apart.
fn has_float_rows(tensor: Tensor) -> bool {
    tensor.kind() == sys::GGML_TYPE_F32
        && tensor.stride(0) == size_of::<f32>()
        && tensor.size(3) == 1
}

/// The weight is one matrix, or one for each head of the input, as in latent attention.
fn is_weight_mul_mat(matrix: Tensor, input: Tensor) -> bool {
    (matrix.is_view() && matrix.is_weight() && matrix.is_on_host())
        && (format(matrix.kind()).is_some() && matrix.is_contiguous() && matrix.size(3) == 1)
        && (has_float_rows(input) || is_flat(matrix, input))
}

/// Whether all the input's dimensions only count rows.
fn is_flat(matrix: Tensor, input: Tensor) -> bool {
    matrix.size(2) == 1 && input.is_dense_f32()
}

fn has_row_factors(rows: Tensor, factors: Tensor) -> bool {
    (rows.is_dense_f32() && factors.is_dense_f32() && rows.size(0) > 1 && factors.size(0) == 1)
        && (1..4).all(|dimension| rows.size(dimension) == factors.size(dimension))
}

/// The usual kind: one mask for all heads, and no position bias.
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
    let is_cache = |tensor: Tensor| {
        let format = format(tensor.kind()).filter(|format| KvCache::FORMATS.contains(format));
        format.is_some_and(|format| tensor.stride(0) == format.block().1)
            && (tensor.is_on_host() && tensor.size(2) == keys.size(2) && tensor.size(3) == 1)
    };
    let [_scale, position_bias, ..] = node.info().op_params;
    (position_bias == 0 && has_float_rows(queries) && is_cache(keys) && is_cache(values))
        && (mask.kind() == sys::GGML_TYPE_F16
            && mask.is_contiguous()
            && mask.size(2) * mask.size(3) == 1)
        && sinks.is_none_or(Tensor::is_dense_f32)
}

/// The kind that keeps only its last state, and whose sequences share no queries or keys.
fn is_plain_delta_net(node: Tensor) -> bool {
    let [states_kept, ..] = node.info().op_params;
    let values = node.source(2).expect("a delta net has values");
    (states_kept == 1 && DeltaNet::supports(values.size(0)))
        && node
            .sources()
            .all(|source| source.size(3) == values.size(3))
        && node
            .sources()
            .take(2)
            .all(|source| source.size(0) == values.size(0))
}

/// # Safety
/// As for [`Operation::run`].
unsafe fn run_delta_net(node: Tensor, kernels: &Kernels, output: &mut [f32]) {
    let source = |index| node.source(index).expect("a delta net has six sources");
    // Every sequence's results, and then their states.
    let (results, states) =
        output.split_at_mut(output.len() - source(5).bytes() / size_of::<f32>());
    let sequences = source(5).size(3);
    let outputs = (results.chunks_mut(results.len() / sequences))
        .zip(states.chunks_mut(states.len() / sequences));
    for (sequence, (results, state)) in outputs.enumerate() {
        let rows = |index| {
            // SAFETY: the caller's promise.
            let all: Heads<f32> = unsafe { heads(source(index)) };
            // Here heads come before tokens.
            Heads {
                data: &all.data[sequence * source(index).stride(3) / size_of::<f32>()..],
                positions: all.count,
                count: all.positions,
                position_stride: all.head_stride,
                head_stride: all.position_stride,
                ..all
            }
        };
        let net = DeltaNet {
            queries: rows(0),
            keys: rows(1),
            values: rows(2),
            decays: rows(3),
            betas: rows(4),
            state: &rows(5).data[..state.len()],
        };
        kernels.advance(&net, results, state);
    }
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
    pub fn of(node: Tensor) -> Option<Self> {
        let operation = match node.op() {
            sys::GGML_OP_MUL_MAT if is_weight_mul_mat(node.source(0)?, node.source(1)?) => {
                Self::MulMat(node)
            }
            sys::GGML_OP_FLASH_ATTN_EXT if is_plain_attention(node) => Self::Attention(node),
            sys::GGML_OP_GATED_DELTA_NET if is_plain_delta_net(node) => Self::DeltaNet(node),
            sys::GGML_OP_MUL if has_row_factors(node.source(0)?, node.source(1)?) => {
                Self::RowFactors(node)
            }
            _ => return None,
        };
        node.is_dense_f32().then_some(operation)
    }

    /// # Safety
    /// ggml's scheduler has given this node to the accelerator, and is running its graph.
    pub unsafe fn run(self, kernels: &mut Kernels) {
        let (Self::MulMat(node)
        | Self::Attention(node)
        | Self::DeltaNet(node)
        | Self::RowFactors(node)) = self;
        if !node.is_computed() {
            return;
        }
        let source = |index| node.source(index).expect("it was checked");
        let format_of = |index| format(source(index).kind()).expect("it was checked");
        // SAFETY: the accelerator's tensors all lie on the host, and a result shares no memory with
        // a source, unless it is wholly in the place of the rows that it scales.
        unsafe {
            let output = cast_slice_mut(node.host_bytes_mut());
            match self {
                Self::MulMat(_) => {
                    let (matrix, weights) = (source(0), source(0).host_bytes());
                    let matrices =
                        Projection::plain(format_of(0), weights, matrix.size(0), matrix.size(1));
                    let mut input = heads(source(1));
                    if is_flat(matrix, source(1)) {
                        input = Heads::rows(input.data, input.width);
                    }
                    kernels.multiply(&matrices, input, output);
                }
                Self::Attention(_) => {
                    let [scale, _, soft_cap, ..] = node
                        .info()
                        .op_params
                        .map(|bits| f32::from_bits(bits as u32));
                    let cache = |index| KvCache {
                        format: format_of(index),
                        heads: heads(source(index)),
                    };
                    let attention = Attention {
                        queries: heads(source(0)),
                        keys: cache(1),
                        values: cache(2),
                        mask: cast_slice(source(3).host_bytes()),
                        mask_stride: source(3).stride(1) / size_of::<u16>(),
                        scale,
                        soft_cap: (soft_cap != 0.0).then_some(soft_cap),
                        sinks: node.source(4).map(|sinks| cast_slice(sinks.host_bytes())),
                    };
                    kernels.attend(&attention, output);
                }
                Self::DeltaNet(_) => run_delta_net(node, kernels, output),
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
