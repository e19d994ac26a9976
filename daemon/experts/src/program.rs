//! A layer's expert FFN as a list of nodes, free of the batch's shape and of where the experts lie.

use berth_ggml::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    Input,
    Ids,
    /// An index into the expert layout's tensors.
    Weight(usize),
    /// The result of an earlier node.
    Node(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NodeOp {
    Compute {
        op: sys::ggml_op,
        parameters: Vec<i32>,
        operands: Vec<Operand>,
    },
    /// Some columns of each row of an earlier node, from a byte offset.
    Columns { node: usize, offset: usize },
    /// Each assignment's value in a tensor that has one for each expert, such as a scale.
    Lookup { weight: usize },
}

/// An operation that gives one row for each assignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: NodeOp,
    pub width: usize,
    /// An earlier node whose memory this one takes over.
    pub overwrites: Option<usize>,
}

/// What is done to each assignment. The last node is the output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FfnProgram {
    pub nodes: Vec<Node>,
    pub input_width: usize,
    /// Each assignment has an input row of its own, not its token's.
    pub input_per_assignment: bool,
}

impl FfnProgram {
    pub(crate) fn output_width(&self) -> usize {
        self.nodes.last().map_or(0, |node| node.width)
    }

    /// Scratch memory for one assignment: its input, its nodes' results, and three indices.
    pub(crate) fn scratch_per_assignment(&self) -> usize {
        let allocates =
            |node: &&Node| node.overwrites.is_none() && !matches!(node.op, NodeOp::Columns { .. });
        let results = self.nodes.iter().filter(allocates).map(|node| node.width);
        size_of::<f32>() * (self.input_width + results.sum::<usize>() + 3)
    }

    /// Lets an element-wise node work in place where nothing else reads its first operand.
    pub(crate) fn reuse_memory(&mut self) {
        let mut readers = vec![0; self.nodes.len()];
        for node in &self.nodes {
            match &node.op {
                NodeOp::Compute { operands, .. } => {
                    for operand in operands {
                        if let Operand::Node(index) = operand {
                            readers[*index] += 1;
                        }
                    }
                }
                NodeOp::Columns { node, .. } => readers[*node] += 1,
                NodeOp::Lookup { .. } => {}
            }
        }
        for index in 0..self.nodes.len() {
            if let NodeOp::Compute { op, operands, .. } = &self.nodes[index].op
                && !matches!(*op, sys::GGML_OP_MUL_MAT_ID | sys::GGML_OP_GLU)
                && let Operand::Node(first) = operands[0]
                && readers[first] == 1
                && matches!(self.nodes[first].op, NodeOp::Compute { .. })
                && self.nodes[first].width == self.nodes[index].width
            {
                self.nodes[index].overwrites = Some(first);
            }
        }
    }
}
