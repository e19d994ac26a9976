//! Cuts a graph of the engine's into runs of nodes, by who computes them.

use std::collections::HashSet;
use std::ops::Range;

use berth_ggml::{BufferType, Tensor, sys};
use berth_host::Operation;

use crate::Result;
use crate::subgraph::{self, ExpertSubgraph};
use crate::weights::ExpertWeights;

pub(crate) enum Piece {
    Experts(Box<ExpertPiece>),
    Dense(Operation),
    /// For the wrapped GPU, or one thread of the CPU.
    Forwarded(View),
}

pub(crate) struct ExpertPiece {
    pub subgraph: ExpertSubgraph,
    /// The subgraph's own nodes, unless it is made up.
    pub nodes: Option<View>,
    /// What the GPU can compute without the subgraph's output, while the host works on that.
    pub meanwhile: Option<View>,
}

/// Each has an id of its own, so that a GPU can record it once.
#[derive(Clone, Copy)]
pub(crate) struct View(pub sys::ggml_cgraph);

// SAFETY: it is used only within a step of the graph which it views, and by one thread.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

/// Among the nodes after a subgraph, the first run that does not need its `output`, if it is worth
/// starting early: the shared expert. Neither it nor any node before it writes in place, so it may
/// move to the front.
pub(crate) fn shared_expert(nodes: &[Tensor], output: Tensor) -> Option<Range<usize>> {
    let mut dependent = HashSet::from([output]);
    let is_pure = |node: &&Tensor| node.is_view() || node.info().view_src.is_null();
    let needs_output =
        Vec::from_iter(nodes.iter().take_while(is_pure).map(|&node| {
            node.sources().any(|it| dependent.contains(&it)) && dependent.insert(node)
        }));
    let start = needs_output.iter().position(|needs| !needs)?;
    let run = start
        ..start
            + needs_output[start..]
                .iter()
                .take_while(|needs| !**needs)
                .count();
    let is_product = |node: &Tensor| node.op() == sys::GGML_OP_MUL_MAT;
    nodes[run.clone()].iter().any(is_product).then_some(run)
}

/// # Safety
/// The engine is running `graph`, with memory for every tensor. The result is valid while the
/// engine runs a graph with this one's id.
pub(crate) unsafe fn cut(
    graph: *mut sys::ggml_cgraph,
    on_gpu: bool,
    weights: &ExpertWeights,
    weights_type: BufferType,
) -> Result<Vec<Piece>> {
    // SAFETY: the caller's promise.
    let nodes = unsafe { Tensor::nodes(graph) };
    // SAFETY: every range below lies within the graph.
    let view = |range: Range<usize>| unsafe {
        (!nodes[range.clone()].iter().all(|node| node.is_view())).then(|| {
            View(sys::ggml_cgraph {
                uid: sys::ggml_graph_next_uid(),
                ..sys::ggml_graph_view(graph, range.start as i32, range.end as i32)
            })
        })
    };
    let mut pieces = Vec::new();
    for segment in subgraph::segments(&nodes, weights_type) {
        let mut range = segment.nodes;
        if let Some(layer) = segment.layer {
            pieces.push(Piece::Experts(Box::new(ExpertPiece {
                subgraph: ExpertSubgraph::parse(&nodes[range.clone()], layer, weights)?,
                nodes: view(range),
                meanwhile: None,
            })));
            continue;
        }
        if let Some(Piece::Experts(before)) = pieces.last_mut().filter(|_| on_gpu)
            && let Some(run) = shared_expert(&nodes[range.clone()], before.subgraph.output)
        {
            let input = before.subgraph.input.addresses();
            let spares_input = |node: &Tensor| {
                let own = node.addresses();
                node.is_view() || own.end <= input.start || own.start >= input.end
            };
            if run.start == 0 && nodes[range.start..][..run.end].iter().all(spares_input) {
                before.meanwhile = view(range.start..range.start + run.end);
                range.start += run.end;
            }
        }
        for index in range.clone().filter(|_| !on_gpu) {
            if let Some(operation) = Operation::of(nodes[index]) {
                pieces.extend(view(range.start..index).map(Piece::Forwarded));
                pieces.push(Piece::Dense(operation));
                range.start = index + 1;
            }
        }
        pieces.extend(view(range).map(Piece::Forwarded));
    }
    Ok(pieces)
}
