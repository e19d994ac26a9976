//! Recognises the FFN programs that berth's fused host kernel can run. Any other runs on ggml's.

use std::sync::Once;

use berth_ggml::{Tensor, sys};
use berth_host::format;
use berth_kernels::{Activation, ActivationValue, ExpertLayer, Format, Projection};

use crate::program::{FfnProgram, NodeOp, Operand};

/// The tensors behind one projection.
#[derive(Clone, Copy, Debug)]
struct ProjectionTensors {
    format: Format,
    matrix: Tensor,
    first_row: usize,
    biases: Option<Tensor>,
    scales: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub(crate) struct FusedFfn {
    gate: Option<ProjectionTensors>,
    up: ProjectionTensors,
    activation: Activation,
    down: ProjectionTensors,
}

struct Matcher<'p> {
    program: &'p FfnProgram,
    weights: &'p [Tensor],
    /// The projections of the input, in the order in which the activation meets them.
    inputs: Vec<(Operand, ProjectionTensors)>,
    activation: Activation,
}

impl<'p> Matcher<'p> {
    fn op(&self, operand: Operand) -> Option<&'p NodeOp> {
        match operand {
            Operand::Node(node) => Some(&self.program.nodes[node].op),
            _ => None,
        }
    }

    /// The parameters and operands of a node that is this operation.
    fn operation(&self, operand: Operand, wanted: sys::ggml_op) -> Option<(&[i32], &[Operand])> {
        match self.op(operand)? {
            NodeOp::Compute {
                op,
                parameters,
                operands,
            } if *op == wanted => Some((parameters, operands)),
            _ => None,
        }
    }

    /// Works back from a projection's result: columns of it, its bias, its scale, its product.
    /// Gives the projection's input too.
    fn projection(&self, mut result: Operand) -> Option<(ProjectionTensors, Operand)> {
        let (mut first_row, mut biases, mut scales) = (0, None, None);
        if let Some(&NodeOp::Columns { node, offset }) = self.op(result) {
            (result, first_row) = (Operand::Node(node), offset / size_of::<f32>());
        }
        if let Some((_, &[sum, Operand::Weight(weight), Operand::Ids])) =
            self.operation(result, sys::GGML_OP_ADD_ID)
        {
            (result, biases) = (sum, Some(self.weights[weight]));
        }
        if let Some((_, &[product, factor])) = self.operation(result, sys::GGML_OP_MUL)
            && let Some(&NodeOp::Lookup { weight }) = self.op(factor)
        {
            (result, scales) = (product, Some(self.weights[weight]));
        }
        let (_, &[Operand::Weight(weight), input, Operand::Ids]) =
            self.operation(result, sys::GGML_OP_MUL_MAT_ID)?
        else {
            return None;
        };
        let matrix = self.weights[weight];
        let tensors = ProjectionTensors {
            format: format(matrix.kind())?,
            matrix,
            first_row,
            biases,
            scales,
        };
        biases
            .into_iter()
            .chain(scales)
            .all(Tensor::is_dense_f32)
            .then_some((tensors, input))
    }

    /// Adds to the activation the nodes that lead from the input's projections to `result`.
    fn value(&mut self, result: Operand) -> Option<ActivationValue> {
        if let Some((tensors, Operand::Input)) = self.projection(result) {
            let known = self.inputs.iter().position(|(known, _)| *known == result);
            let index = known.unwrap_or_else(|| {
                self.inputs.push((result, tensors));
                self.inputs.len() - 1
            });
            // The kernels treat both alike, but a lone one has to be up.
            return [Activation::UP, Activation::GATE].get(index).copied();
        }
        let NodeOp::Compute {
            op,
            parameters,
            operands,
        } = self.op(result)?
        else {
            return None;
        };
        let values: Vec<ActivationValue> = operands
            .iter()
            .map(|&operand| self.value(operand))
            .collect::<Option<_>>()?;
        let (activation, kind) = (&mut self.activation, parameters[0] as u32);
        let float = |index: usize| f32::from_bits(parameters[index] as u32);
        Some(match (*op, &values[..]) {
            (sys::GGML_OP_MUL, &[x, y]) => activation.multiply(x, y),
            (sys::GGML_OP_SQR, &[x]) => activation.multiply(x, x),
            (sys::GGML_OP_SCALE, &[x]) => activation.affine(x, float(0), float(1)),
            (sys::GGML_OP_CLAMP, &[x]) => activation.clamp(x, float(0), float(1)),
            (sys::GGML_OP_UNARY, &[x]) => match kind {
                sys::GGML_UNARY_OP_RELU => activation.relu(x),
                sys::GGML_UNARY_OP_SILU => activation.silu(x),
                sys::GGML_UNARY_OP_GELU => activation.gelu(x),
                sys::GGML_UNARY_OP_TANH => activation.tanh(x),
                sys::GGML_UNARY_OP_SIGMOID => activation.sigmoid(x),
                _ => return None,
            },
            // The second parameter says whether gate and up are swapped.
            (sys::GGML_OP_GLU, &[gate, up]) if parameters[1] == 0 => {
                let (alpha, limit) = (float(2), float(3));
                let mut clamped = || {
                    (
                        activation.clamp(gate, f32::NEG_INFINITY, limit),
                        activation.clamp(up, -limit, limit),
                    )
                };
                let (gate, up) = match kind {
                    sys::GGML_GLU_OP_REGLU => (activation.relu(gate), up),
                    sys::GGML_GLU_OP_SWIGLU => (activation.silu(gate), up),
                    sys::GGML_GLU_OP_GEGLU => (activation.gelu(gate), up),
                    sys::GGML_GLU_OP_SWIGLU_CLAMP => {
                        let (gate, up) = clamped();
                        (activation.silu(gate), up)
                    }
                    sys::GGML_GLU_OP_SWIGLU_OAI => {
                        let (gate, up) = clamped();
                        (
                            activation.swish(gate, alpha),
                            activation.affine(up, 1.0, 1.0),
                        )
                    }
                    _ => return None,
                };
                activation.multiply(gate, up)
            }
            _ => return None,
        })
    }
}

impl FusedFfn {
    /// `weights` are the layer's tensors on the host.
    pub(crate) fn of(program: &FfnProgram, weights: &[Tensor]) -> Option<Self> {
        let fused = Self::recognise(program, weights);
        // A plan goes by the types alone, so it has promised berth's kernels.
        if fused.is_none() && weights.iter().all(|weight| format(weight.kind()).is_some()) {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                tracing::warn!(
                    "berth has no kernel for this model's activation, so its experts run on ggml's"
                )
            });
        }
        fused
    }

    fn recognise(program: &FfnProgram, weights: &[Tensor]) -> Option<Self> {
        let mut matcher = Matcher {
            program,
            weights,
            inputs: Vec::new(),
            activation: Activation::default(),
        };
        let (down, hidden) =
            matcher.projection(Operand::Node(program.nodes.len().checked_sub(1)?))?;
        matcher.value(hidden)?;
        let mut inputs = matcher.inputs.into_iter().map(|(_, tensors)| tensors);
        let fused = Self {
            up: inputs.next()?,
            gate: inputs.next(),
            activation: matcher.activation,
            down,
        };
        (fused.layer().is_supported() && down.matrix.size(1) == program.output_width())
            .then_some(fused)
    }

    pub(crate) fn layer(&self) -> ExpertLayer<'_> {
        ExpertLayer {
            gate: self.gate.as_ref().map(ProjectionTensors::projection),
            up: self.up.projection(),
            activation: &self.activation,
            down: self.down.projection(),
        }
    }
}

impl ProjectionTensors {
    fn projection(&self) -> Projection<'_> {
        // SAFETY: the executor's weights lie in host memory that is never written.
        let memory = |tensor: Tensor| unsafe { tensor.host_bytes() };
        Projection {
            format: self.format,
            weights: memory(self.matrix),
            columns: self.matrix.size(0),
            rows: self.matrix.size(1),
            first_row: self.first_row,
            biases: self.biases.map(memory).map(bytemuck::cast_slice),
            scales: self.scales.map(memory).map(bytemuck::cast_slice),
        }
    }
}
