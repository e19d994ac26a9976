//! One layer's experts, in one parallel region with one barrier.

use std::ops::Range;

use crate::quantized::{self, BLOCK, Block, GROUP};
use crate::team::{self, Member, Runs, Shared, Tasks};
use crate::{Attention, Format, Instructions, Layer, Projection};

/// The tokens that share one unpacking of the weights. Their blocks and sums stay in the L1 cache.
pub(crate) const TILE_TOKENS: usize = 32;
/// In rows, whose weights stay in the L2 cache from one tile of tokens to the next.
const LONGEST_TASK: usize = 256;
/// In a large batch, enough that threads finish together.
const TASKS_PER_THREAD: usize = 8;
/// Fewer input values than this are quantised sooner than the team wakes.
const WORTH_A_TEAM: usize = 1 << 15;

/// Multiplies up to [`GROUP`] whole rows, of this many bytes each, by up to [`TILE_TOKENS`] rows of
/// blocks, giving one list of products for each token.
///
/// # Safety
/// The CPU has the instructions, and each token has the blocks that a row needs.
pub(crate) type Multiply = unsafe fn(&[u8], usize, &[*const Block], &mut [[f32; GROUP]]);

#[derive(Clone, Copy, Debug)]
struct Pair {
    expert: usize,
    input: usize,
    output: usize,
}

/// Keeps its buffers from call to call, so that a step allocates nothing.
#[derive(Debug)]
pub struct Kernels {
    instructions: Instructions,
    threads: usize,
    inputs: Vec<Block>,
    /// What `inputs` holds: its format, columns and rows.
    taken: Option<(Format, usize, usize)>,
    hidden: Vec<Block>,
    /// Sorted by expert.
    pairs: Vec<Pair>,
    /// Each expert's run of `pairs`.
    experts: Vec<Range<usize>>,
    /// For the two phases of a layer.
    runs: [Runs; 2],
}

fn blocks(columns: usize) -> usize {
    columns.div_ceil(BLOCK)
}

fn grown(buffer: &mut Vec<Block>, blocks: usize) -> Shared<Block> {
    if buffer.len() < blocks {
        buffer.resize(blocks, Block::default());
    }
    Shared(buffer.as_mut_ptr())
}

impl Kernels {
    pub fn new(instructions: Instructions, threads: usize) -> Self {
        let threads = threads.max(1);
        Self {
            instructions,
            threads,
            inputs: Vec::new(),
            taken: None,
            hidden: Vec::new(),
            pairs: Vec::new(),
            experts: Vec::new(),
            runs: [Runs::new(threads), Runs::new(threads)],
        }
    }

    /// Takes in the rows that `matrix`, or a layer with it as its gate, is applied to next. The
    /// output may then overwrite them.
    ///
    /// # Panics
    /// If the matrix is not supported.
    pub fn take_input(&mut self, matrix: &Projection, input: &[f32]) {
        assert!(matrix.is_supported());
        let (format, columns) = (matrix.format, matrix.columns);
        let rows = input.len() / columns;
        let (to, tasks) = (
            grown(&mut self.inputs, rows * blocks(columns)),
            Tasks::new(rows),
        );
        let work = || {
            while let Some(row) = tasks.take() {
                // SAFETY: `Instructions` vouches for the CPU, and this row's blocks are this task's.
                unsafe {
                    quantize_row(
                        to.at(row * blocks(columns)),
                        format,
                        &input[row * columns..][..columns],
                    )
                };
            }
        };
        if input.len() < WORTH_A_TEAM {
            work()
        } else {
            team::run(self.threads, |_| work())
        }
        self.taken = Some((format, columns, rows));
    }

    /// Gives a row for each head of each query's position, one position after another.
    ///
    /// # Panics
    /// If the sizes disagree, or a width is not a multiple of 8.
    pub fn attend(&self, attention: &Attention, output: &mut [f32]) {
        let queries = attention.queries;
        assert!(
            attention.is_valid()
                && output.len() == queries.positions * queries.count * attention.values.width
        );
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every set of `Instructions` includes AVX2, and the sizes were just checked.
        unsafe {
            crate::attention::run(attention, self.threads, output)
        }
    }

    /// Multiplies each of `rows` by its own factor, in place.
    pub fn scale_rows(&self, rows: &mut [f32], factors: &[f32]) {
        let width = rows.len().checked_div(factors.len()).unwrap_or(0);
        let (rows, tasks) = (
            Shared(rows.as_mut_ptr()),
            Tasks::new(factors.len().div_ceil(GROUP)),
        );
        let work = || {
            while let Some(task) = tasks.take() {
                for (row, factor) in factors.iter().enumerate().skip(task * GROUP).take(GROUP) {
                    // SAFETY: the row lies within `rows`, and is this task's alone.
                    let row =
                        unsafe { std::slice::from_raw_parts_mut(rows.at(row * width), width) };
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
        };
        if factors.len() <= GROUP {
            work()
        } else {
            team::run(self.threads, |_| work())
        }
    }

    /// How many rows were taken in, which must have been for this layout.
    fn inputs_for(&self, matrix: &Projection) -> usize {
        let (format, columns, rows) = self.taken.expect("the input comes first");
        assert_eq!((format, columns), (matrix.format, matrix.columns));
        rows
    }

    /// Multiplies every input row by one plain matrix.
    ///
    /// # Panics
    /// If the input was taken for another layout, or `output` has another size.
    pub fn multiply(&mut self, matrix: &Projection, output: &mut [f32]) {
        let tokens = self.inputs_for(matrix);
        assert_eq!(output.len(), tokens * matrix.rows);
        if output.is_empty() {
            return;
        }
        self.pairs.clear();
        self.pairs.extend((0..tokens).map(|row| Pair {
            expert: 0,
            input: row,
            output: row,
        }));
        let inputs = Shared(self.inputs.as_mut_ptr());
        let pass = Pass {
            instructions: self.instructions,
            pairs: &self.pairs,
            inputs,
            hidden: inputs,
            output: Shared(output.as_mut_ptr()),
        };
        let all = 0..tokens;
        let phase = Phase::new(std::slice::from_ref(&all), matrix.rows, &mut self.runs[0]);
        team::run(self.threads, |member| {
            let mut products = NO_PRODUCTS;
            for (pairs, rows) in phase.tasks_of(member) {
                // SAFETY: `Instructions` vouches for the CPU. Each pair has an input row and an
                // output row of its own, and these columns of it are this task's alone.
                unsafe { pass.down(matrix, pairs, rows, &mut products) };
            }
        });
    }

    /// Computes these rows of `output`, given in rising order, each with its expert. A row's input
    /// is the one at its number divided by `rows_per_input`. Other rows are left as they are.
    ///
    /// # Panics
    /// If the input was taken for another layout, or a row or an expert does not exist.
    pub fn run(
        &mut self,
        layer: &Layer,
        rows: impl Iterator<Item = (usize, usize)>,
        rows_per_input: usize,
        output: &mut [f32],
    ) {
        let inputs = self.inputs_for(&layer.gate);
        assert!(layer.is_supported());
        self.pairs.clear();
        self.pairs.extend(rows.map(|(row, expert)| Pair {
            expert,
            input: row / rows_per_input,
            output: row,
        }));
        let Some(last) = self.pairs.last() else {
            return;
        };
        assert!(last.input < inputs && last.output < output.len() / layer.down.rows);
        assert!(self.pairs.is_sorted_by(|a, b| a.output < b.output));

        self.pairs
            .sort_unstable_by_key(|pair| (pair.expert, pair.output));
        self.experts.clear();
        for run in self.pairs.chunk_by(|a, b| a.expert == b.expert) {
            let start = self.experts.last().map_or(0, |run| run.end);
            self.experts.push(start..start + run.len());
        }

        let pass = Pass {
            instructions: self.instructions,
            pairs: &self.pairs,
            inputs: Shared(self.inputs.as_mut_ptr()),
            hidden: grown(
                &mut self.hidden,
                self.pairs.len() * blocks(layer.down.columns),
            ),
            output: Shared(output.as_mut_ptr()),
        };
        let [first, second] = &mut self.runs;
        let first = Phase::new(&self.experts, layer.down.columns, first);
        let second = Phase::new(&self.experts, layer.down.rows, second);
        team::run(self.threads, |member| {
            let mut products = [NO_PRODUCTS; 2];
            for (pairs, rows) in first.tasks_of(member) {
                // SAFETY: `Instructions` vouches for the CPU. The inputs exist, as checked above,
                // and these rows of these pairs are this task's alone.
                unsafe { pass.gate_and_up(layer, pairs, rows, &mut products) };
            }
            member.meet();
            for (pairs, rows) in second.tasks_of(member) {
                // SAFETY: as above. Output rows differ and exist, and `hidden` is whole.
                unsafe { pass.down(&layer.down, pairs, rows, &mut products[0]) };
            }
        });
    }
}

/// Cuts each expert's rows into tasks.
struct Phase<'k> {
    experts: &'k [Range<usize>],
    rows: usize,
    rows_per_task: usize,
    runs: &'k Runs,
}

impl<'k> Phase<'k> {
    fn new(experts: &'k [Range<usize>], rows: usize, runs: &'k mut Runs) -> Self {
        // Tokens that fill several tiles are read again for each task, so those get long ones.
        let rows_per_task = if experts.iter().all(|pairs| pairs.len() <= TILE_TOKENS) {
            // Two groups where there are plenty, since taking a task stalls the reads under way.
            if experts.len() * rows >= 8 * GROUP * runs.threads() {
                2 * GROUP
            } else {
                GROUP
            }
        } else {
            let cuts = (runs.threads() * TASKS_PER_THREAD).div_ceil(experts.len());
            rows.div_ceil(cuts)
                .next_multiple_of(GROUP)
                .min(LONGEST_TASK)
        };
        runs.deal(experts.len() * rows.div_ceil(rows_per_task));
        Self {
            experts,
            rows,
            rows_per_task,
            runs,
        }
    }

    /// For each task, one expert's pairs and some of its rows.
    fn tasks_of(&self, member: &Member) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let cuts = self.rows.div_ceil(self.rows_per_task);
        self.runs.tasks_of(member).map(move |task| {
            let first = task % cuts * self.rows_per_task;
            (
                self.experts[task / cuts].clone(),
                first..self.rows.min(first + self.rows_per_task),
            )
        })
    }
}

struct Pass<'k> {
    instructions: Instructions,
    pairs: &'k [Pair],
    inputs: Shared<Block>,
    /// A row for each of `pairs`.
    hidden: Shared<Block>,
    output: Shared<f32>,
}

type Products = [[f32; GROUP]; TILE_TOKENS];
const NO_PRODUCTS: Products = [[0.0; GROUP]; TILE_TOKENS];

/// Runs of pairs of nearly equal length, since a short one would pay as much for unpacking.
fn tiles(pairs: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let length = pairs.len().div_ceil(pairs.len().div_ceil(TILE_TOKENS));
    pairs
        .clone()
        .step_by(length)
        .map(move |start| start..pairs.end.min(start + length))
}

impl Pass<'_> {
    /// The products of `rows`, at most a group of them, with one expert's tokens.
    ///
    /// # Safety
    /// As for [`Multiply`].
    #[inline(always)]
    unsafe fn project(
        &self,
        matrix: &Projection,
        expert: usize,
        rows: Range<usize>,
        tokens: &[*const Block],
        products: &mut Products,
    ) {
        let (weights, products) = (
            matrix.slice(expert, rows.start, rows.len()),
            &mut products[..tokens.len()],
        );
        // SAFETY: the caller's promise.
        unsafe {
            self.instructions.multiplier(matrix.format)(
                weights,
                matrix.row_bytes(),
                tokens,
                products,
            )
        };
        for products in products {
            matrix.finish(expert, rows.start, &mut products[..rows.len()]);
        }
    }

    /// # Safety
    /// The CPU has the instructions, and no other thread has these rows of these pairs.
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
    unsafe fn gate_and_up(
        &self,
        layer: &Layer,
        pairs: Range<usize>,
        rows: Range<usize>,
        [gates, ups]: &mut [Products; 2],
    ) {
        let (
            Layer {
                gate,
                up,
                activation,
                down,
            },
            expert,
        ) = (layer, self.pairs[pairs.start].expert);

        let mut tokens = [std::ptr::null(); TILE_TOKENS];
        for tile in tiles(pairs) {
            for (token, pair) in tokens.iter_mut().zip(&self.pairs[tile.clone()]) {
                *token = self.inputs.at(pair.input * blocks(gate.columns));
            }
            for first in rows.clone().step_by(GROUP) {
                // SAFETY: the caller's promise; `hidden` has a row of the right length for each pair.
                unsafe {
                    self.project(
                        gate,
                        expert,
                        first..first + GROUP,
                        &tokens[..tile.len()],
                        gates,
                    );
                    self.project(up, expert, first..first + GROUP, &tokens[..tile.len()], ups);
                    for ((pair, gate), up) in tile.clone().zip(&mut *gates).zip(&*ups) {
                        activation.apply(gate, up);
                        let row = self.hidden.at(pair * blocks(down.columns));
                        quantized::store_group(row, first / GROUP, down.format, gate);
                        if first + GROUP == down.columns {
                            quantized::pad(row, down.columns, down.format);
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::gate_and_up`], which has finished for these pairs.
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
    unsafe fn down(
        &self,
        down: &Projection,
        pairs: Range<usize>,
        rows: Range<usize>,
        products: &mut Products,
    ) {
        let expert = self.pairs[pairs.start].expert;
        let mut tokens = [std::ptr::null(); TILE_TOKENS];
        for tile in tiles(pairs) {
            for (token, pair) in tokens.iter_mut().zip(tile.clone()) {
                *token = self.hidden.at(pair * blocks(down.columns));
            }
            for first in rows.clone().step_by(GROUP) {
                let count = GROUP.min(rows.end - first);
                // SAFETY: the caller's promise; each pair's row lies within the output.
                unsafe {
                    self.project(
                        down,
                        expert,
                        first..first + count,
                        &tokens[..tile.len()],
                        products,
                    );
                    for (pair, products) in self.pairs[tile.clone()].iter().zip(&*products) {
                        self.output
                            .at(pair.output * down.rows + first)
                            .copy_from_nonoverlapping(products.as_ptr(), count);
                    }
                }
            }
        }
    }
}

/// # Safety
/// The CPU has the instructions, and `row` points to blocks for `values` that are ours alone.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
unsafe fn quantize_row(row: *mut Block, format: Format, values: &[f32]) {
    // SAFETY: the caller's promise.
    unsafe {
        for (index, group) in values.as_chunks().0.iter().enumerate() {
            quantized::store_group(row, index, format, group);
        }
        quantized::pad(row, values.len(), format);
    }
}
