//! Builds the ggml graph that runs an FFN program for one expert batch, over one slot buffer.

use berth_ggml::{Buffer, BufferType, Tensor, sys};

use crate::arena::{Arena, place_in};
use crate::expert_batch::RoutingShape;
use crate::program::{FfnProgram, NodeOp, Operand};

/// Memory of the engine's graph, by value, so that a cached graph never points into an old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    buffer: sys::ggml_backend_buffer_t,
    address: usize,
    count: usize,
}

// SAFETY: the buffer is used only within a step of the engine's graph, and by one thread.
unsafe impl Send for Rows {}

impl Rows {
    pub(crate) fn of(tensor: Tensor) -> Self {
        Self {
            buffer: tensor.buffer(),
            address: tensor.address(),
            count: tensor.size(1) * tensor.size(2),
        }
    }

    pub(crate) fn within(tensor: Tensor, offset: usize, count: usize) -> Self {
        Self {
            address: tensor.address() + offset,
            count,
            ..Self::of(tensor)
        }
    }
}

/// A batch in place learns its slots, which the host does not know yet, by `GET_ROWS` from a row of
/// the slot table. The stride is in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SlotSource {
    pub row: Rows,
    pub ids: Rows,
    pub ids_stride: usize,
}

/// How a batch gets its input and gives its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowIo {
    /// Through the host, which sends this many input rows for each of the batch's tokens.
    ViaHost { inputs: usize },
    /// The batch has the subgraph's own shape, and uses its tensors as they are.
    InPlace {
        input: Rows,
        output: Rows,
        slots: SlotSource,
    },
    /// On the dense device: `GET_ROWS` from the subgraph's input, and `SET_ROWS` into its output.
    /// The entries after the first `written` are padding.
    Indexed {
        input: Rows,
        output: Rows,
        written: usize,
    },
}

/// A graph with its tensors in a device's scratch memory.
#[derive(Debug)]
pub(crate) struct DeviceGraph {
    graph: *mut sys::ggml_cgraph,
    /// What the host sends, in order: the slots, then the input rows for `ViaHost`, or the input's
    /// and the output's row numbers for `Indexed`. For a merge, the rows and their numbers. For a
    /// gather, the slots to read.
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
    _arena: Arena,
}

// SAFETY: the graph lies in the arena, and once it is shared only the queue that runs it reads it.
unsafe impl Send for DeviceGraph {}
// SAFETY: as above.
unsafe impl Sync for DeviceGraph {}

impl DeviceGraph {
    pub(crate) fn raw(&self) -> *mut sys::ggml_cgraph {
        self.graph
    }

    pub(crate) fn nodes(&self) -> Vec<Tensor> {
        // SAFETY: the graph lies in our arena.
        unsafe { Tensor::nodes(self.graph) }
    }

    /// Lets a GPU record the graph once and launch it again.
    pub(crate) fn mark_reusable(&self) {
        // SAFETY: the graph lies in our arena.
        unsafe { (*self.graph).uid = sys::ggml_graph_next_uid() }
    }
}

/// Every graph starts at the beginning of the scratch memory: a device runs one at a time.
pub(crate) struct GraphBuilder<'s> {
    arena: Arena,
    capacity: usize,
    scratch: &'s Buffer,
    buffer_type: BufferType,
    taken: usize,
}

impl<'s> GraphBuilder<'s> {
    /// The most tensors that a graph has, for a program of this many nodes.
    pub(crate) fn tensors(nodes: usize) -> usize {
        4 * nodes + 16
    }

    pub(crate) fn new(scratch: &'s Buffer, buffer_type: BufferType, nodes: usize) -> Self {
        let capacity = Self::tensors(nodes);
        Self {
            arena: Arena::new(capacity),
            capacity,
            scratch,
            buffer_type,
            taken: 0,
        }
    }

    /// `None` when the scratch memory is used up.
    fn place(&mut self, tensor: Tensor) -> Option<Tensor> {
        let start = self.taken;
        self.taken += tensor.alloc_size(self.buffer_type);
        (self.taken <= self.scratch.size()).then(|| place_in(tensor, self.scratch, start))?;
        Some(tensor)
    }

    fn input(&mut self, kind: sys::ggml_type, shape: [usize; 3]) -> Option<Tensor> {
        self.place(self.arena.tensor(kind, shape))
    }

    fn place_over(tensor: Tensor, rows: Rows) -> Tensor {
        // SAFETY: the tensor is new, and a graph runs only for a subgraph that has these very rows.
        unsafe { tensor.place(rows.buffer, rows.address) };
        tensor
    }

    fn table(&self, rows: Rows, width: usize) -> Tensor {
        let shape = [width, rows.count, 1];
        Self::place_over(self.arena.tensor(sys::GGML_TYPE_F32, shape), rows)
    }

    /// The rows of a two-dimensional `table` that `indices` name, as `[width, used, tokens]`.
    fn get_rows(
        &mut self,
        table: Tensor,
        indices: Tensor,
        routing: RoutingShape,
    ) -> Option<Tensor> {
        let width = table.size(0);
        let (shape, sources) = ([width, routing.entries(), 1], [table, indices]);
        let rows = self.place(self.arena.get_rows(sources, shape))?;
        Some(self.arena.reshape(rows, routing.of_rows(width)))
    }

    pub(crate) fn batch(
        mut self,
        program: &FfnProgram,
        weights: &[Tensor],
        routing: RoutingShape,
        row_io: RowIo,
    ) -> Option<DeviceGraph> {
        let ids_shape = [routing.used, routing.tokens, 1];
        let mut inputs = Vec::new();
        let ids = match row_io {
            RowIo::InPlace {
                slots:
                    SlotSource {
                        row,
                        ids,
                        ids_stride,
                    },
                ..
            } => {
                // Every token looks in the same row.
                let row_shape = [1, row.count, routing.tokens];
                let table = self.arena.strided(row_shape, [size_of::<i32>(), 0]);
                let indices = self
                    .arena
                    .strided(ids_shape, [ids_stride, ids_stride * routing.tokens]);
                let sources = [Self::place_over(table, row), Self::place_over(indices, ids)];
                let slots = self.place(self.arena.get_rows(sources, routing.of_rows(1)))?;
                self.arena.reshape(slots, ids_shape)
            }
            _ => {
                inputs.push(self.input(sys::GGML_TYPE_I32, ids_shape)?);
                inputs[0]
            }
        };
        let input = match row_io {
            RowIo::ViaHost { inputs: rows } => {
                let shape = [program.input_width, rows, routing.tokens];
                inputs.push(self.input(sys::GGML_TYPE_F32, shape)?);
                inputs[1]
            }
            RowIo::InPlace { input, .. } => {
                let shape = [
                    program.input_width,
                    input.count / routing.tokens,
                    routing.tokens,
                ];
                Self::place_over(self.arena.tensor(sys::GGML_TYPE_F32, shape), input)
            }
            RowIo::Indexed { input, written, .. } => {
                for count in [routing.entries(), written] {
                    inputs.push(self.input(sys::GGML_TYPE_I32, [count, 1, 1])?);
                }
                self.get_rows(self.table(input, program.input_width), inputs[1], routing)?
            }
        };

        let mut results: Vec<Tensor> = Vec::with_capacity(program.nodes.len());
        for (index, node) in program.nodes.iter().enumerate() {
            results.push(match &node.op {
                NodeOp::Columns { node: of, offset } => {
                    self.arena.columns(results[*of], node.width, *offset)
                }
                NodeOp::Lookup { weight } => {
                    let values = self
                        .arena
                        .reshape(weights[*weight], [1, weights[*weight].size(0), 1]);
                    self.get_rows(
                        values,
                        self.arena.reshape(ids, [routing.entries(), 1, 1]),
                        routing,
                    )?
                }
                NodeOp::Compute {
                    op,
                    parameters,
                    operands,
                } => {
                    let resolve = |operand: &Operand| match *operand {
                        Operand::Input => input,
                        Operand::Ids => ids,
                        Operand::Weight(weight) => weights[weight],
                        Operand::Node(node) => results[node],
                    };
                    let sources: Vec<Tensor> = operands.iter().map(resolve).collect();
                    let shape = routing.of_rows(node.width);
                    let result = self.arena.node(*op, parameters, shape, &sources);
                    match (row_io, node.overwrites) {
                        (RowIo::InPlace { output, .. }, _) if index + 1 == program.nodes.len() => {
                            Self::place_over(result, output)
                        }
                        (_, Some(earlier)) => Self::place_over(result, Rows::of(results[earlier])),
                        _ => self.place(result)?,
                    }
                }
            });
        }

        let mut last = *results.last()?;
        if let RowIo::Indexed {
            output, written, ..
        } = row_io
        {
            let (arena, width) = (&self.arena, program.output_width());
            let rows = arena.first_rows(last, written);
            last = arena.scatter(self.table(output, width), rows, inputs[2]);
        }
        Some(self.finish(inputs, &[last]))
    }

    /// Writes `count` rows that the host sends into a subgraph's output.
    pub(crate) fn merge(mut self, output: Rows, width: usize, count: usize) -> Option<DeviceGraph> {
        let inputs = vec![
            self.input(sys::GGML_TYPE_F32, [width, count, 1])?,
            self.input(sys::GGML_TYPE_I32, [count, 1, 1])?,
        ];
        let last = self
            .arena
            .scatter(self.table(output, width), inputs[0], inputs[1]);
        Some(self.finish(inputs, &[last]))
    }

    /// Copies `count` slots from one slot buffer to the start of another, whatever their type. Each
    /// is given as its tensors and its count of slots.
    pub(crate) fn gather(
        mut self,
        from: (&[Tensor], usize),
        to: (&[Tensor], usize),
        count: usize,
    ) -> Option<DeviceGraph> {
        let slots = self.input(sys::GGML_TYPE_I32, [count, 1, 1])?;
        let copies = from.0.iter().zip(to.0).map(|(&source, &target)| {
            // As floats, whose bits a plain move keeps. Vulkan copies half of a long row of integers.
            let words = target.bytes() / to.1 / size_of::<f32>();
            let table = self.arena.tensor(sys::GGML_TYPE_F32, [words, from.1, 1]);
            let sources = [Self::place_over(table, Rows::of(source)), slots];
            Self::place_over(
                self.arena.get_rows(sources, [words, count, 1]),
                Rows::of(target),
            )
        });
        let copies: Vec<Tensor> = copies.collect();
        Some(self.finish(vec![slots], &copies))
    }

    fn finish(self, inputs: Vec<Tensor>, outputs: &[Tensor]) -> DeviceGraph {
        // SAFETY: the arena has room for a graph of `capacity` tensors, and the outputs lie in it.
        let graph = unsafe {
            let graph = sys::ggml_new_graph_custom(self.arena.raw(), self.capacity, false);
            for output in outputs {
                // Keeps a back end from fusing the output away.
                sys::ggml_set_output(output.raw());
                sys::ggml_build_forward_expand(graph, output.raw());
            }
            graph
        };
        DeviceGraph {
            graph,
            inputs,
            output: outputs[0],
            _arena: self.arena,
        }
    }
}
