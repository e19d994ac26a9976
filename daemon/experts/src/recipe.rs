//! Recognises the programs that berth's own host kernels can run. Any other is replayed on ggml's.

use berth_ggml::sys;
use berth_kernels::{Activation, Format, Instructions, Layer, Projection};

use crate::region::{Action, Operand, Program};
use crate::tensor::Tensor;

/// Whose kernels multiply by the weights that lie on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostKernels {
    /// berth's, for the types and activations that they cover.
    #[default]
    Berth,
    /// ggml's, which give the plain engine's logits bit for bit.
    Ggml,
}

impl HostKernels {
    /// `None` where ggml's are used throughout.
    pub(crate) fn instructions(self) -> Option<Instructions> {
        Instructions::available()
            .into_iter()
            .next()
            .filter(|_| self == Self::Berth)
    }
}

/// The tensors behind one projection.
#[derive(Clone, Copy, Debug)]
struct Ingredients {
    format: Format,
    matrix: Tensor,
    first_row: usize,
    biases: Option<Tensor>,
    scales: Option<Tensor>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    gate: Ingredients,
    up: Ingredients,
    activation: Activation,
    down: Ingredients,
}

pub(crate) fn format(kind: sys::ggml_type) -> Option<Format> {
    match kind {
        sys::GGML_TYPE_Q4_K => Some(Format::Q4K),
        sys::GGML_TYPE_Q5_K => Some(Format::Q5K),
        sys::GGML_TYPE_Q6_K => Some(Format::Q6K),
        sys::GGML_TYPE_Q8_0 => Some(Format::Q8_0),
        sys::GGML_TYPE_MXFP4 => Some(Format::Mxfp4),
        _ => None,
    }
}

struct Reader<'p> {
    program: &'p Program,
    parts: &'p [Tensor],
}

impl Reader<'_> {
    fn action(&self, operand: Operand) -> Option<&Action> {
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
}

impl Recipe {
    /// `parts` are the layer's tensors on the host.
    pub(crate) fn of(program: &Program, parts: &[Tensor]) -> Option<Self> {
        let reader = Reader { program, parts };
        let (down, hidden) =
            reader.projection(Operand::Step(program.steps.len().checked_sub(1)?))?;
        // The second parameter says whether gate and up are swapped.
        let (&[kind, 0, alpha, limit, ..], &[gate, up]) =
            reader.operation(hidden, sys::GGML_OP_GLU)?
        else {
            return None;
        };
        let [alpha, limit] = [alpha, limit].map(|bits| f32::from_bits(bits as u32));
        let activation = match kind as sys::ggml_glu_op {
            sys::GGML_GLU_OP_SWIGLU => Activation::SwiGlu,
            sys::GGML_GLU_OP_SWIGLU_OAI => Activation::ClampedSwiGlu { alpha, limit },
            _ => return None,
        };
        let ((gate, Operand::Input), (up, Operand::Input)) =
            (reader.projection(gate)?, reader.projection(up)?)
        else {
            return None;
        };
        let recipe = Self {
            gate,
            up,
            activation,
            down,
        };
        (recipe.layer().is_supported() && down.matrix.size(1) == program.output_width())
            .then_some(recipe)
    }

    pub(crate) fn layer(&self) -> Layer<'_> {
        Layer {
            gate: self.gate.projection(),
            up: self.up.projection(),
            activation: self.activation,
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
