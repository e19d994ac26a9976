//! Recognises the programs that berth's own host kernels can run. Any other is replayed on ggml's.

use std::sync::Once;

use berth_ggml::sys;
use berth_host::format;
use berth_kernels::{Activation, Format, Layer, Projection, Value};

use crate::program::{Action, Operand, Program};
use berth_ggml::Tensor;

/// The tensors behind one projection.
#[derive(Clone, Copy, Debug)]
struct Ingredients {
    format: Format,
    matrix: Tensor,
    first_row: usize,
    biases: Option<Tensor>,
    scales: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    gate: Option<Ingredients>,
    up: Ingredients,
    activation: Activation,
    down: Ingredients,
}

struct Reader<'p> {
    program: &'p Program,
    parts: &'p [Tensor],
    /// The projections of the input, in the order in which the activation meets them.
    inputs: Vec<(Operand, Ingredients)>,
    activation: Activation,
}

impl<'p> Reader<'p> {
    fn action(&self, operand: Operand) -> Option<&'p Action> {
        match operand {
            Operand::Step(step) => Some(&self.program.steps[step].action),
            _ => None,
        }
    }

    /// The parameters and operands of a step that is this operation.
    fn operation(&self, operand: Operand, wanted: sys::ggml_op) -> Option<(&[i32], &[Operand])> {
        match self.action(operand)? {
            Action::Compute {
                op,
                parameters,
                operands,
            } if *op == wanted => Some((parameters, operands)),
            _ => None,
        }
    }

    /// Works back from a projection's result: columns of it, its bias, its scale, its product.
    /// Gives the projection's input too.
    fn projection(&self, mut result: Operand) -> Option<(Ingredients, Operand)> {
        let (mut first_row, mut biases, mut scales) = (0, None, None);
        if let Some(&Action::Columns { step, offset }) = self.action(result) {
            (result, first_row) = (Operand::Step(step), offset / size_of::<f32>());
        }
        if let Some((_, &[sum, Operand::Part(part), Operand::Ids])) =
            self.operation(result, sys::GGML_OP_ADD_ID)
        {
            (result, biases) = (sum, Some(self.parts[part]));
        }
        if let Some((_, &[product, factor])) = self.operation(result, sys::GGML_OP_MUL)
            && let Some(&Action::Lookup { part }) = self.action(factor)
        {
            (result, scales) = (product, Some(self.parts[part]));
        }
        let (_, &[Operand::Part(part), input, Operand::Ids]) =
            self.operation(result, sys::GGML_OP_MUL_MAT_ID)?
        else {
            return None;
        };
        let matrix = self.parts[part];
        let ingredients = Ingredients {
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
            .then_some((ingredients, input))
    }

    /// Adds the steps that lead from the input's projections to `result`.
    fn value(&mut self, result: Operand) -> Option<Value> {
        if let Some((ingredients, Operand::Input)) = self.projection(result) {
            let known = self.inputs.iter().position(|(known, _)| *known == result);
            let index = known.unwrap_or_else(|| {
                self.inputs.push((result, ingredients));
                self.inputs.len() - 1
            });
            // The kernels treat both alike, but a lone one has to be up.
            return [Activation::UP, Activation::GATE].get(index).copied();
        }
        let Action::Compute {
            op,
            parameters,
            operands,
        } = self.action(result)?
        else {
            return None;
        };
        let values: Vec<Value> = operands
            .iter()
            .map(|&operand| self.value(operand))
            .collect::<Option<_>>()?;
        let (steps, kind) = (&mut self.activation, parameters[0] as u32);
        let float = |index: usize| f32::from_bits(parameters[index] as u32);
        Some(match (*op, &values[..]) {
            (sys::GGML_OP_MUL, &[x, y]) => steps.multiply(x, y),
            (sys::GGML_OP_SQR, &[x]) => steps.multiply(x, x),
            (sys::GGML_OP_SCALE, &[x]) => steps.affine(x, float(0), float(1)),
            (sys::GGML_OP_CLAMP, &[x]) => steps.clamp(x, float(0), float(1)),
            (sys::GGML_OP_UNARY, &[x]) => match kind {
                sys::GGML_UNARY_OP_RELU => steps.relu(x),
                sys::GGML_UNARY_OP_SILU => steps.silu(x),
                sys::GGML_UNARY_OP_GELU => steps.gelu(x),
                sys::GGML_UNARY_OP_TANH => steps.tanh(x),
                sys::GGML_UNARY_OP_SIGMOID => steps.sigmoid(x),
                _ => return None,
            },
            // The second parameter says whether gate and up are swapped.
            (sys::GGML_OP_GLU, &[gate, up]) if parameters[1] == 0 => {
                let (alpha, limit) = (float(2), float(3));
                let mut clamped = || {
                    (
                        steps.clamp(gate, f32::NEG_INFINITY, limit),
                        steps.clamp(up, -limit, limit),
                    )
                };
                let (gate, up) = match kind {
                    sys::GGML_GLU_OP_REGLU => (steps.relu(gate), up),
                    sys::GGML_GLU_OP_SWIGLU => (steps.silu(gate), up),
                    sys::GGML_GLU_OP_GEGLU => (steps.gelu(gate), up),
                    sys::GGML_GLU_OP_SWIGLU_CLAMP => {
                        let (gate, up) = clamped();
                        (steps.silu(gate), up)
                    }
                    sys::GGML_GLU_OP_SWIGLU_OAI => {
                        let (gate, up) = clamped();
                        (steps.swish(gate, alpha), steps.affine(up, 1.0, 1.0))
                    }
                    _ => return None,
                };
                steps.multiply(gate, up)
            }
            _ => return None,
        })
    }
}

impl Recipe {
    /// `parts` are the layer's tensors on the host.
    pub(crate) fn of(program: &Program, parts: &[Tensor]) -> Option<Self> {
        let recipe = Self::read(program, parts);
        // A plan goes by the types alone, so it has promised berth's kernels.
        if recipe.is_none() && parts.iter().all(|part| format(part.kind()).is_some()) {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                tracing::warn!(
                    "berth has no kernel for this model's activation, so its experts run on ggml's"
                )
            });
        }
        recipe
    }

    fn read(program: &Program, parts: &[Tensor]) -> Option<Self> {
        let mut reader = Reader {
            program,
            parts,
            inputs: Vec::new(),
            activation: Activation::default(),
        };
        let (down, hidden) =
            reader.projection(Operand::Step(program.steps.len().checked_sub(1)?))?;
        reader.value(hidden)?;
        let mut inputs = reader
            .inputs
            .into_iter()
            .map(|(_, ingredients)| ingredients);
        let recipe = Self {
            up: inputs.next()?,
            gate: inputs.next(),
            activation: reader.activation,
            down,
        };
        (recipe.layer().is_supported() && down.matrix.size(1) == program.output_width())
            .then_some(recipe)
    }

    pub(crate) fn layer(&self) -> Layer<'_> {
        Layer {
            gate: self.gate.as_ref().map(Ingredients::projection),
            up: self.up.projection(),
            activation: &self.activation,
            down: self.down.projection(),
        }
    }
}

impl Ingredients {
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
