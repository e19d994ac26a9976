//! Builds the graph that does a region's program for one job, over one bank.

use berth_ggml::{Buffer, BufferType, sys};

use crate::arena::Arena;
use crate::program::{Action, Operand, Program};
use crate::share::Grid;
use berth_ggml::Tensor;

/// Memory of the engine's graph, by value, so that a kept graph never points into an old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    buffer: sys::ggml_backend_buffer_t,
    address: usize,
    count: usize,
}

// SAFETY: the buffer is used only by the thread that runs the engine's graph.
unsafe impl Send for Rows {}

impl Rows {
    pub(crate) fn of(tensor: Tensor) -> Self {
        Self {
            buffer: tensor.buffer(),
            address: tensor.address(),
            count: tensor.size(1) * tensor.size(2),
        }
    }
}

/// How a job gets its input and gives its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wiring {
    /// Through the host, which sends this many input rows for each of the job's tokens.
    Carried { inputs: usize },
    /// The job has the region's own grid, and uses its tensors as they are.
    InPlace { input: Rows, output: Rows },
    /// On the region's device: rows are picked from its input and written into its output.
    Picked { input: Rows, output: Rows },
}

/// A graph with its tensors in a device's scratch memory.
#[derive(Debug)]
pub(crate) struct Replay {
    graph: *mut sys::ggml_cgraph,
    /// What the host sends, in order: the slots, then the input rows if carried, or the input's
    /// and the output's row numbers if picked. For a merge, the rows and their numbers.
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
    _arena: Arena,
}

// SAFETY: the graph lies in the arena, and once it is shared only the queue that runs it reads it.
unsafe impl Send for Replay {}
// SAFETY: as above.
unsafe impl Sync for Replay {}

impl Replay {
    pub(crate) fn graph(&self) -> *mut sys::ggml_cgraph {
        self.graph
    }

    pub(crate) fn nodes(&self) -> Vec<Tensor> {
        // SAFETY: the graph lies in our arena.
        unsafe { Tensor::nodes(self.graph) }
    }

    /// Lets a GPU record the graph once and replay it.
    pub(crate) fn mark_kept(&self) {
        // SAFETY: the graph lies in our arena.
        unsafe { (*self.graph).uid = sys::ggml_graph_next_uid() }
    }
}

/// Every graph starts at the beginning of the scratch memory: a device runs one at a time.
pub(crate) struct Builder<'s> {
    arena: Arena,
    capacity: usize,
    scratch: &'s Buffer,
    buffer_type: BufferType,
    taken: usize,
}

impl<'s> Builder<'s> {
    /// The most tensors that a graph has, for a program of this many steps.
    pub(crate) fn tensors(steps: usize) -> usize {
        4 * steps + 16
    }

    pub(crate) fn new(scratch: &'s Buffer, buffer_type: BufferType, steps: usize) -> Self {
        let capacity = Self::tensors(steps);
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
        self.taken += tensor.room(self.buffer_type);
        (self.taken <= self.scratch.size()).then(|| tensor.place_in(self.scratch, start))?;
        Some(tensor)
    }

    fn input(&mut self, kind: sys::ggml_type, shape: [usize; 3]) -> Option<Tensor> {
        self.place(self.arena.tensor(kind, shape))
    }

    fn over(tensor: Tensor, rows: Rows) -> Tensor {
        // SAFETY: the tensor is new, and a graph runs only for a region that has these very rows.
        unsafe { tensor.place(rows.buffer, rows.address) };
        tensor
    }

    fn table(&self, rows: Rows, width: usize) -> Tensor {
        Self::over(
            self.arena
                .tensor(sys::GGML_TYPE_F32, [width, rows.count, 1]),
            rows,
        )
    }

    /// The rows of a two-dimensional `table` that `indices` name, as `[width, used, tokens]`.
    fn pick(&mut self, table: Tensor, indices: Tensor, grid: Grid) -> Option<Tensor> {
        let width = table.size(0);
        let picked = self.place(self.arena.node(
            sys::GGML_OP_GET_ROWS,
            &[],
            [width, grid.cells(), 1],
            &[table, indices],
        ))?;
        Some(self.arena.reshape(picked, [width, grid.used, grid.tokens]))
    }

    pub(crate) fn job(
        mut self,
        program: &Program,
        bank: &[Tensor],
        grid: Grid,
        wiring: Wiring,
    ) -> Option<Replay> {
        let ids = self.input(sys::GGML_TYPE_I32, [grid.used, grid.tokens, 1])?;
        let mut inputs = vec![ids];
        let input = match wiring {
            Wiring::Carried { inputs: rows } => {
                inputs.push(
                    self.input(sys::GGML_TYPE_F32, [program.input_width, rows, grid.tokens])?,
                );
                inputs[1]
            }
            Wiring::InPlace { input, .. } => {
                let shape = [program.input_width, input.count / grid.tokens, grid.tokens];
                Self::over(self.arena.tensor(sys::GGML_TYPE_F32, shape), input)
            }
            Wiring::Picked { input, .. } => {
                for _ in 0..2 {
                    inputs.push(self.input(sys::GGML_TYPE_I32, [grid.cells(), 1, 1])?);
                }
                self.pick(self.table(input, program.input_width), inputs[1], grid)?
            }
        };

        let mut results: Vec<Tensor> = Vec::with_capacity(program.steps.len());
        for (index, step) in program.steps.iter().enumerate() {
            results.push(match &step.action {
                Action::Columns { step: of, offset } => {
                    self.arena.columns(results[*of], step.width, *offset)
                }
                Action::Lookup { part } => {
                    let values = self.arena.reshape(bank[*part], [1, bank[*part].size(0), 1]);
                    self.pick(values, self.arena.reshape(ids, [grid.cells(), 1, 1]), grid)?
                }
                Action::Compute {
                    op,
                    parameters,
                    operands,
                } => {
                    let resolve = |operand: &Operand| match *operand {
                        Operand::Input => input,
                        Operand::Ids => ids,
                        Operand::Part(part) => bank[part],
                        Operand::Step(step) => results[step],
                    };
                    let sources: Vec<Tensor> = operands.iter().map(resolve).collect();
                    let node = self.arena.node(
                        *op,
                        parameters,
                        [step.width, grid.used, grid.tokens],
                        &sources,
                    );
                    match (wiring, step.overwrites) {
                        (Wiring::InPlace { output, .. }, _) if index + 1 == program.steps.len() => {
                            Self::over(node, output)
                        }
                        (_, Some(earlier)) => Self::over(node, Rows::of(results[earlier])),
                        _ => self.place(node)?,
                    }
                }
            });
        }

        let mut last = *results.last()?;
        if let Wiring::Picked { output, .. } = wiring {
            let rows = self
                .arena
                .reshape(last, [program.output_width(), grid.cells(), 1]);
            last = self
                .arena
                .scatter(self.table(output, program.output_width()), rows, inputs[2]);
        }
        Some(self.finish(inputs, last))
    }

    /// Writes `count` rows that the host sends into a region's output.
    pub(crate) fn merge(mut self, output: Rows, width: usize, count: usize) -> Option<Replay> {
        let inputs = vec![
            self.input(sys::GGML_TYPE_F32, [width, count, 1])?,
            self.input(sys::GGML_TYPE_I32, [count, 1, 1])?,
        ];
        let last = self
            .arena
            .scatter(self.table(output, width), inputs[0], inputs[1]);
        Some(self.finish(inputs, last))
    }

    fn finish(self, inputs: Vec<Tensor>, output: Tensor) -> Replay {
        // SAFETY: the arena has room for a graph of `capacity` tensors, and `output` lies in it.
        let graph = unsafe {
            // Keeps a back end from fusing the output away.
            sys::ggml_set_output(output.raw());
            let graph = sys::ggml_new_graph_custom(self.arena.raw(), self.capacity, false);
            sys::ggml_build_forward_expand(graph, output.raw());
            graph
        };
        Replay {
            graph,
            inputs,
            output,
            _arena: self.arena,
        }
    }
}
