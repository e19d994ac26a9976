//! A layer's expert operations, apart from the batch's shape and from where the experts lie.

use berth_ggml::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    Input,
    Ids,
    /// An index into the class's parts.
    Part(usize),
    /// The result of an earlier step.
    Step(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Compute {
        op: sys::ggml_op,
        parameters: Vec<i32>,
        operands: Vec<Operand>,
    },
    /// Part of each row of an earlier step, from a byte offset.
    Columns { step: usize, offset: usize },
    /// Each pair's value in a part that has one for each expert.
    Lookup { part: usize },
}

/// An operation that gives one row for each pair of a token and an expert.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub action: Action,
    pub width: usize,
    /// An earlier step whose memory this one takes over.
    pub overwrites: Option<usize>,
}

/// What is done to each pair. The last step is the output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub steps: Vec<Step>,
    pub input_width: usize,
    /// Each pair has an input row of its own, not its token's.
    pub input_per_pair: bool,
}

impl Program {
    pub(crate) fn output_width(&self) -> usize {
        self.steps.last().map_or(0, |step| step.width)
    }

    /// Scratch memory for one pair: its input, its steps' results, and three indices.
    pub(crate) fn pair_bytes(&self) -> usize {
        let allocates = |step: &&Step| {
            step.overwrites.is_none() && !matches!(step.action, Action::Columns { .. })
        };
        size_of::<f32>()
            * (self.input_width
                + self
                    .steps
                    .iter()
                    .filter(allocates)
                    .map(|step| step.width)
                    .sum::<usize>()
                + 3)
    }

    /// Lets an element-wise step work in place where nothing else reads its first operand.
    pub(crate) fn reuse_memory(&mut self) {
        let mut readers = vec![0; self.steps.len()];
        for step in &self.steps {
            match &step.action {
                Action::Compute { operands, .. } => {
                    for operand in operands {
                        if let Operand::Step(index) = operand {
                            readers[*index] += 1;
                        }
                    }
                }
                Action::Columns { step, .. } => readers[*step] += 1,
                Action::Lookup { .. } => {}
            }
        }
        for index in 0..self.steps.len() {
            if let Action::Compute { op, operands, .. } = &self.steps[index].action
                && !matches!(*op, sys::GGML_OP_MUL_MAT_ID | sys::GGML_OP_GLU)
                && let Operand::Step(first) = operands[0]
                && readers[first] == 1
                && matches!(self.steps[first].action, Action::Compute { .. })
                && self.steps[first].width == self.steps[index].width
            {
                self.steps[index].overwrites = Some(first);
            }
        }
    }
}
