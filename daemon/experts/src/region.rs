//! Finds each layer's expert operations in the engine's graph, and reads them into a program.

use std::ops::Range;

use berth_ggml::{BufferType, sys};

use crate::names::expert_layer;
use crate::program::{Action, Operand, Program, Step};
use crate::recipe::Recipe;
use crate::weights::Weights;
use crate::{Error, Result};
use berth_ggml::Tensor;

/// The layer whose region this tensor belongs to, judged by its ancestry. `home` is the buffer
/// type of the executor's weights.
pub(crate) fn claim(tensor: Tensor, home: BufferType) -> Option<u32> {
    let source = |index| claim(tensor.source(index)?, home);
    match tensor.op() {
        sys::GGML_OP_NONE => {
            // SAFETY: a tensor's buffer is null or live.
            let ours =
                unsafe { tensor.buffer().as_ref() }.is_some_and(|buffer| buffer.buft == home.raw());
            ours.then(|| expert_layer(tensor.name()))?
        }
        sys::GGML_OP_MUL_MAT_ID => source(0),
        sys::GGML_OP_ADD_ID => source(1),
        sys::GGML_OP_RESHAPE | sys::GGML_OP_REPEAT | sys::GGML_OP_GET_ROWS => {
            claim(scale_under(tensor)?, home)
        }
        // Mixing in the router's weights ends the region: their ancestry is not ours.
        sys::GGML_OP_GLU
        | sys::GGML_OP_UNARY
        | sys::GGML_OP_CLAMP
        | sys::GGML_OP_SCALE
        | sys::GGML_OP_SQR
        | sys::GGML_OP_MUL
        | sys::GGML_OP_VIEW => source(0).filter(|&layer| {
            tensor
                .sources()
                .skip(1)
                .all(|other| claim(other, home) == Some(layer))
        }),
        _ => None,
    }
}

/// The engine picks each pair's scale by reshaping the scales, repeating them and getting rows.
fn scale_under(tensor: Tensor) -> Option<Tensor> {
    match tensor.op() {
        sys::GGML_OP_NONE => Some(tensor),
        sys::GGML_OP_RESHAPE | sys::GGML_OP_REPEAT | sys::GGML_OP_GET_ROWS => {
            scale_under(tensor.source(0)?)
        }
        _ => None,
    }
}

/// One layer's expert operations in a graph.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    /// An index into the executor's layers.
    pub layer: usize,
    /// `[width, 1 or used, tokens]`
    pub input: Tensor,
    /// `[used, tokens]`
    pub ids: Tensor,
    /// `[width, used, tokens]`
    pub output: Tensor,
    pub program: Program,
    /// Present if berth's own kernels can run the program.
    pub recipe: Option<Recipe>,
}

/// A run of a graph's nodes: one layer's region, or what lies between two.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub nodes: Range<usize>,
    pub layer: Option<u32>,
}

pub(crate) fn pieces(nodes: &[Tensor], home: BufferType) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    for (index, &node) in nodes.iter().enumerate().filter(|(_, node)| !node.is_view()) {
        let layer = claim(node, home);
        match pieces.last_mut() {
            Some(last) if last.layer == layer => last.nodes.end = index + 1,
            // Views after a region are not its own, and a GPU fuses operations across them.
            Some(last) if last.layer.is_some() => {
                let start = last.nodes.end;
                pieces.push(Piece {
                    nodes: start..index + 1,
                    layer,
                });
            }
            Some(last) => {
                last.nodes.end = index;
                pieces.push(Piece {
                    nodes: index..index + 1,
                    layer,
                });
            }
            None => pieces.push(Piece {
                nodes: 0..index + 1,
                layer,
            }),
        }
    }
    pieces
}

/// The input and the output of a region, given as its piece's nodes.
pub(crate) fn ends(nodes: &[Tensor]) -> Option<(Tensor, Tensor)> {
    let first = nodes
        .iter()
        .find(|node| node.op() == sys::GGML_OP_MUL_MAT_ID)?;
    first.source(1).zip(nodes.last().copied())
}

impl Region {
    /// How many of the output's rows share one of the input's.
    pub(crate) fn rows_per_input(&self) -> usize {
        self.ids.size(0) / self.input.size(1)
    }

    pub(crate) fn parse(nodes: &[Tensor], number: u32, weights: &Weights) -> Result<Self> {
        let unfamiliar = |what: &str| Error::Unfamiliar(format!("layer {number} {what}"));
        let layer = weights
            .index_of(number)
            .ok_or_else(|| unfamiliar("has no experts on the host"))?;
        let first = nodes
            .iter()
            .find(|node| node.op() == sys::GGML_OP_MUL_MAT_ID);
        let ((input, output), ids) = (ends(nodes).zip(first.and_then(|node| node.source(2))))
            .ok_or_else(|| unfamiliar("multiplies by no expert"))?;
        let mut parser = Parser {
            input,
            ids,
            parts: &weights.layers[layer].tensors,
            seen: Vec::new(),
            steps: Vec::new(),
        };
        parser
            .operand(output)
            .ok_or_else(|| unfamiliar("has an expert operation with another input"))?;

        // Only the output is written, so every other result must have been on the way to it.
        let needed = |node: &Tensor| {
            node.is_view() || node.op() == sys::GGML_OP_REPEAT || parser.seen.contains(node)
        };
        let (used, tokens) = (ids.size(0), ids.size(1));
        let familiar = nodes.iter().all(needed)
            && (input.is_dense_f32() && output.is_dense_f32())
            && ([1, used].contains(&input.size(1)) && input.size(2) == tokens)
            && (output.size(1) == used && output.size(2) == tokens);
        if !familiar {
            return Err(unfamiliar("has expert operations of an unknown shape"));
        }
        let mut program = Program {
            steps: parser.steps,
            input_width: input.size(0),
            input_per_pair: input.size(1) > 1,
        };
        program.reuse_memory();
        Ok(Self {
            layer,
            input,
            ids,
            output,
            recipe: Recipe::of(&program, &weights.layers[layer].tensors),
            program,
        })
    }
}

struct Parser<'w> {
    input: Tensor,
    ids: Tensor,
    parts: &'w [Tensor],
    /// The engine's tensor behind each step.
    seen: Vec<Tensor>,
    steps: Vec<Step>,
}

impl Parser<'_> {
    fn part(&self, tensor: Tensor) -> Option<usize> {
        self.parts.iter().position(|&part| part == tensor)
    }

    fn operand(&mut self, tensor: Tensor) -> Option<Operand> {
        let known = [(self.input, Operand::Input), (self.ids, Operand::Ids)]
            .into_iter()
            .find(|(end, _)| *end == tensor);
        let known = (known.map(|(_, operand)| operand))
            .or_else(|| self.part(tensor).map(Operand::Part))
            .or_else(|| {
                self.seen
                    .iter()
                    .position(|&seen| seen == tensor)
                    .map(Operand::Step)
            });
        if known.is_some() {
            return known;
        }
        let action = match tensor.op() {
            sys::GGML_OP_GET_ROWS if tensor.source(1) == Some(self.ids) && tensor.size(0) == 1 => {
                Action::Lookup {
                    part: self.part(scale_under(tensor)?)?,
                }
            }
            sys::GGML_OP_VIEW => {
                let viewed = tensor.source(0)?;
                let Operand::Step(step) = self.operand(viewed)? else {
                    return None;
                };
                if (1..3).any(|axis| {
                    (tensor.size(axis), tensor.stride(axis))
                        != (viewed.size(axis), viewed.stride(axis))
                }) {
                    return None;
                }
                Action::Columns {
                    step,
                    offset: tensor.info().view_offs - viewed.info().view_offs,
                }
            }
            _ if tensor.is_view() => return None,
            op => {
                let operands = tensor
                    .sources()
                    .map(|source| self.operand(source))
                    .collect::<Option<_>>()?;
                Action::Compute {
                    op,
                    parameters: tensor.info().op_params.to_vec(),
                    operands,
                }
            }
        };
        self.seen.push(tensor);
        self.steps.push(Step {
            action,
            width: tensor.size(0),
            overwrites: None,
        });
        Some(Operand::Step(self.steps.len() - 1))
    }
}
