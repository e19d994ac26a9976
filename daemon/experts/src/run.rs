//! One run of an expert subgraph, and the rows that it leaves on the host.

use crate::expert_batch::RoutingShape;
use crate::subgraph::ExpertSubgraph;

/// Up to this many tokens of a prompt are quickest on a GPU's decode kernels. A prefill's last layer
/// often has no more, as only tokens with an output reach it.
const FEW_TOKENS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct SubgraphRun<'r> {
    pub subgraph: &'r ExpertSubgraph,
    pub routing: RoutingShape,
    /// Only a prefill streams experts, and only other steps cache their graphs for the next.
    pub is_prefill: bool,
    /// A copy of the subgraph's input; empty unless some batch goes via the host.
    pub input: &'r [f32],
}

impl<'r> SubgraphRun<'r> {
    pub(crate) fn new(subgraph: &'r ExpertSubgraph, reads_prompt: bool) -> Self {
        let (used, tokens) = (subgraph.ids.size(0), subgraph.ids.size(1));
        Self {
            subgraph,
            routing: RoutingShape { used, tokens },
            is_prefill: reads_prompt && tokens > FEW_TOKENS,
            input: &[],
        }
    }

    pub(crate) fn input_row(&self, output_row: usize) -> usize {
        output_row / self.subgraph.rows_per_input()
    }

    pub(crate) fn output_width(&self) -> usize {
        self.subgraph.program.output_width()
    }
}

/// Rows of a subgraph's output that have yet to be written to it.
#[derive(Default)]
pub(crate) struct Results {
    pub rows: Vec<usize>,
    /// Theirs, one after another. It never shrinks, so that it is zeroed only once.
    values: Vec<f32>,
}

impl Results {
    /// Adds rows, and gives the room for their values.
    pub(crate) fn add(
        &mut self,
        rows: impl IntoIterator<Item = usize>,
        width: usize,
    ) -> &mut [f32] {
        let start = self.rows.len() * width;
        self.rows.extend(rows);
        let end = self.rows.len() * width;
        if end > self.values.len() {
            self.values.resize(end, 0.0);
        }
        &mut self.values[start..end]
    }

    pub(crate) fn values(&self, width: usize) -> &[f32] {
        &self.values[..self.rows.len() * width]
    }

    /// `output` has every row of the subgraph.
    pub(crate) fn copy_to(&self, output: &mut [f32], width: usize) {
        for (row, values) in self.rows.iter().zip(self.values.chunks(width)) {
            output[row * width..][..width].copy_from_slice(values);
        }
    }
}
