//! Finds each layer's expert operations in the engine's graph, and reads them into a program.

use std::ops::Range;

use berth_ggml::{BufferType, Tensor, sys};

use crate::fused_ffn::FusedFfn;
use crate::names::expert_layer;
use crate::program::{FfnProgram, Node, NodeOp, Operand};
use crate::weights::ExpertWeights;
use crate::{Error, Result};

/// The layer whose subgraph this tensor belongs to, judged by its sources. `weights_type` is
/// the buffer type of the executor's weights.
pub(crate) fn layer_of(tensor: Tensor, weights_type: BufferType) -> Option<u32> {
    let source = |index| layer_of(tensor.source(index)?, weights_type);
    match tensor.op() {
        sys::GGML_OP_NONE => {
            // SAFETY: a tensor's buffer is null or live.
            let ours = unsafe { tensor.buffer().as_ref() }
                .is_some_and(|buffer| buffer.buft == weights_type.raw());
            ours.then(|| expert_layer(tensor.name()))?
        }
        sys::GGML_OP_MUL_MAT_ID => source(0),
        sys::GGML_OP_ADD_ID => source(1),
        sys::GGML_OP_RESHAPE | sys::GGML_OP_REPEAT | sys::GGML_OP_GET_ROWS => {
            layer_of(scale_under(tensor)?, weights_type)
        }
        // Mixing in the router's weights ends the subgraph: they do not come from an expert.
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
                .all(|other| layer_of(other, weights_type) == Some(layer))
        }),
        _ => None,
    }
}

/// The engine picks each assignment's scale by reshaping the scales, repeating them and getting rows.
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
pub(crate) struct ExpertSubgraph {
    /// An index into the executor's layers.
    pub layer: usize,
    /// `[width, 1 or used, tokens]`
    pub input: Tensor,
    /// `[used, tokens]`
    pub ids: Tensor,
    /// `[width, used, tokens]`
    pub output: Tensor,
    pub program: FfnProgram,
    /// Present if berth's own kernels can run the program.
    pub fused: Option<FusedFfn>,
}

/// A run of a graph's nodes: one layer's subgraph, or what lies between two.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub nodes: Range<usize>,
    pub layer: Option<u32>,
}

pub(crate) fn segments(nodes: &[Tensor], weights_type: BufferType) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for (index, &node) in nodes.iter().enumerate().filter(|(_, node)| !node.is_view()) {
        let layer = layer_of(node, weights_type);
        let start = match segments.last_mut() {
            Some(last) if last.layer == layer => {
                last.nodes.end = index + 1;
                continue;
            }
            // Views after a subgraph are not its own, and a GPU fuses operations across them.
            Some(last) if last.layer.is_some() => last.nodes.end,
            Some(last) => {
                last.nodes.end = index;
                index
            }
            None => 0,
        };
        let nodes = start..index + 1;
        segments.push(Segment { nodes, layer });
    }
    segments
}

/// The input, the ids and the output of a subgraph, given as its segment's nodes.
pub(crate) fn boundary(nodes: &[Tensor]) -> Option<[Tensor; 3]> {
    let first = nodes
        .iter()
        .find(|node| node.op() == sys::GGML_OP_MUL_MAT_ID)?;
    Some([first.source(1)?, first.source(2)?, *nodes.last()?])
}

impl ExpertSubgraph {
    /// How many of the output's rows share one of the input's.
    pub(crate) fn rows_per_input(&self) -> usize {
        self.ids.size(0) / self.input.size(1)
    }

    /// From one token's ids to the next one's, in values. The engine's are a view with gaps.
    pub(crate) fn ids_stride(&self) -> usize {
        self.ids.stride(1) / size_of::<i32>()
    }

    pub(crate) fn parse(nodes: &[Tensor], number: u32, weights: &ExpertWeights) -> Result<Self> {
        let mut parsed = Self::parse_program(nodes, number, weights)?;
        parsed.fused = FusedFfn::of(&parsed.program, &weights.layers[parsed.layer].tensors);
        Ok(parsed)
    }

    /// Without `fused`, so the weights need no memory.
    pub(crate) fn parse_program(
        nodes: &[Tensor],
        number: u32,
        weights: &ExpertWeights,
    ) -> Result<Self> {
        let unfamiliar = |what: &str| Error::Unfamiliar(format!("layer {number} {what}"));
        let layer = weights
            .index_of(number)
            .ok_or_else(|| unfamiliar("has no experts on the host"))?;
        let [input, ids, output] =
            boundary(nodes).ok_or_else(|| unfamiliar("multiplies by no expert"))?;
        let mut parser = ProgramParser {
            input,
            ids,
            weights: &weights.layers[layer].tensors,
            seen: Vec::new(),
            nodes: Vec::new(),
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
            && ids.stride(0) == size_of::<i32>()
            && (input.is_dense_f32() && output.is_dense_f32())
            && ([1, used].contains(&input.size(1)) && input.size(2) == tokens)
            && (output.size(1) == used && output.size(2) == tokens);
        if !familiar {
            return Err(unfamiliar("has expert operations of an unknown shape"));
        }
        let mut program = FfnProgram {
            nodes: parser.nodes,
            input_width: input.size(0),
            input_per_assignment: input.size(1) > 1,
        };
        program.reuse_memory();
        Ok(Self {
            layer,
            input,
            ids,
            output,
            fused: None,
            program,
        })
    }
}

struct ProgramParser<'w> {
    input: Tensor,
    ids: Tensor,
    weights: &'w [Tensor],
    /// The engine's tensor behind each node.
    seen: Vec<Tensor>,
    nodes: Vec<Node>,
}

impl ProgramParser<'_> {
    fn weight(&self, tensor: Tensor) -> Option<usize> {
        self.weights.iter().position(|&weight| weight == tensor)
    }

    fn operand(&mut self, tensor: Tensor) -> Option<Operand> {
        if tensor == self.input {
            return Some(Operand::Input);
        } else if tensor == self.ids {
            return Some(Operand::Ids);
        } else if let Some(index) = self.weight(tensor) {
            return Some(Operand::Weight(index));
        } else if let Some(index) = self.seen.iter().position(|&seen| seen == tensor) {
            return Some(Operand::Node(index));
        }
        let op = match tensor.op() {
            sys::GGML_OP_GET_ROWS if tensor.source(1) == Some(self.ids) && tensor.size(0) == 1 => {
                NodeOp::Lookup {
                    weight: self.weight(scale_under(tensor)?)?,
                }
            }
            sys::GGML_OP_VIEW => {
                let viewed = tensor.source(0)?;
                let Operand::Node(node) = self.operand(viewed)? else {
                    return None;
                };
                if (1..3).any(|axis| {
                    (tensor.size(axis), tensor.stride(axis))
                        != (viewed.size(axis), viewed.stride(axis))
                }) {
                    return None;
                }
                NodeOp::Columns {
                    node,
                    offset: tensor.info().view_offs - viewed.info().view_offs,
                }
            }
            _ if tensor.is_view() => return None,
            ggml_op => {
                let operands = tensor
                    .sources()
                    .map(|source| self.operand(source))
                    .collect::<Option<_>>()?;
                NodeOp::Compute {
                    op: ggml_op,
                    parameters: tensor.info().op_params.to_vec(),
                    operands,
                }
            }
        };
        self.seen.push(tensor);
        self.nodes.push(Node {
            op,
            width: tensor.size(0),
            overwrites: None,
        });
        Some(Operand::Node(self.nodes.len() - 1))
    }
}
