//! One layer's experts, in one parallel region with one barrier. A plain product is its last phase.

use std::ops::Range;

use crate::input::{Buffer, Form, GROUP, Rows};
use crate::pairs::{Pairs, Phase};
use crate::product::{Multiply, Products, TILE_ROWS, TILE_TOKENS};
use crate::simd::{Kernel, Simd, compiled};
use crate::team::{self, Member, Runs, Shared, Tasks};
use crate::{Format, Heads, Layer, Projection};

/// The input of the next products, in each form that they need.
#[derive(Debug, Default)]
pub(crate) struct Input {
    buffers: [Buffer; 2],
    forms: [Option<Form>; 2],
    columns: usize,
    pub rows: usize,
}

impl Input {
    /// # Panics
    /// If it was taken for another kind of matrix.
    fn rows_for<S: Simd>(&mut self, matrix: &Projection) -> Rows {
        let form = matrix.format.product::<S>().1;
        let index = self.forms.iter().position(|&taken| taken == Some(form));
        let index = index
            .filter(|_| matrix.columns == self.columns)
            .expect("the input comes first");
        self.buffers[index].rows(form, self.columns, self.rows)
    }
}

pub(crate) struct TakeInput<'a> {
    pub from: Heads<'a, f32>,
    pub formats: [Format; 2],
    pub to: &'a mut Input,
    pub threads: usize,
}

impl Kernel for TakeInput<'_> {
    fn run<S: Simd>(self) {
        let Self { from, to, .. } = self;
        let [first, second] = self.formats.map(|format| format.product::<S>().1);
        to.forms = [Some(first), (second != first).then_some(second)];
        (to.columns, to.rows) = (from.width, from.positions * from.count);
        for (buffer, form) in to.buffers.iter_mut().zip(to.forms.into_iter().flatten()) {
            let rows = buffer.rows(form, to.columns, to.rows);
            team::share(
                self.threads,
                to.rows * to.columns,
                &Tasks::new(to.rows),
                |row| {
                    let values =
                        &from.from(row % from.positions, row / from.positions)[..from.width];
                    // SAFETY: the buffer has this row, which is this task's alone.
                    compiled!(S, unsafe { rows.store_row::<S>(row, values) })
                },
            );
        }
    }
}

/// A matrix with its kernel, and the rows that it multiplies.
struct Stage<'a> {
    matrix: &'a Projection<'a>,
    multiply: Multiply,
    input: Rows,
}

type Tile = [Products; TILE_TOKENS];

impl<'a> Stage<'a> {
    fn new<S: Simd>(matrix: &'a Projection, input: Rows) -> Self {
        Self {
            matrix,
            multiply: matrix.format.product::<S>().0,
            input,
        }
    }

    /// The products of at most a group of one expert's rows with these rows of the input.
    ///
    /// # Safety
    /// The input's rows exist, and are not written meanwhile.
    #[inline(always)]
    unsafe fn project(
        &self,
        expert: usize,
        rows: &Range<usize>,
        inputs: impl Iterator<Item = usize>,
        products: &mut [Products],
    ) {
        let mut tokens = [const { std::mem::MaybeUninit::uninit() }; TILE_TOKENS];
        let count = tokens
            .iter_mut()
            .zip(inputs)
            .map(|(token, row)| token.write(self.input.at(row)))
            .count();
        let weights = self.matrix.slice(expert, rows.start, rows.len());
        let padded;
        // Hardly any matrix ends within a tile, so a copy will do for those.
        let weights = if rows.len().is_multiple_of(TILE_ROWS) {
            weights
        } else {
            let missing = rows.len().next_multiple_of(TILE_ROWS) - rows.len();
            padded = [weights, &vec![0; missing * self.matrix.row_bytes()]].concat();
            &padded
        };
        // SAFETY: the caller's promise; the input is in this kernel's form, and the tokens were written.
        unsafe {
            (self.multiply)(
                weights,
                self.matrix.columns,
                tokens[..count].assume_init_ref(),
                products,
            )
        };
        for products in products {
            self.matrix
                .finish(expert, rows.start, &mut products.0[..rows.len()]);
        }
    }

    /// Writes each pair's products to its row of `output`. `input` gives a pair's row by its index.
    ///
    /// # Safety
    /// As for [`Self::project`]. `output` has the pairs' rows, and only this phase writes them.
    #[inline(always)]
    unsafe fn finish(
        &self,
        pairs: &Pairs,
        phase: &Phase,
        member: &Member,
        input: impl Fn(usize) -> usize,
        tile: &mut Tile,
        output: Shared<f32>,
    ) {
        phase.work(
            member,
            #[inline(always)]
            |indices, rows| {
                let (own, products) = (&pairs.all[indices.clone()], &mut tile[..indices.len()]);
                // SAFETY: the caller's promise, and these columns of these rows are this task's alone.
                unsafe {
                    self.project(own[0].expert, &rows, indices.map(&input), products);
                    for (pair, products) in own.iter().zip(products) {
                        let to = output.at(pair.output * self.matrix.rows + rows.start);
                        match rows.len() {
                            GROUP => to.cast::<[f32; GROUP]>().write(products.0),
                            count => to.copy_from_nonoverlapping(products.0.as_ptr(), count),
                        }
                    }
                }
            },
        );
    }
}

/// What both kinds of pass work with. The pairs have been checked against input and output.
pub(crate) struct Pass<'a> {
    pub input: &'a mut Input,
    pub pairs: &'a Pairs,
    pub runs: &'a mut [Runs; 2],
    pub output: &'a mut [f32],
}

thread_local! {
    /// A thread's products of gate and of up.
    static TILES: std::cell::RefCell<Box<[Tile; 2]>> = Box::new([[Products([0.0; GROUP]); TILE_TOKENS]; 2]).into();
}

pub(crate) struct Product<'a>(pub Pass<'a>, pub &'a Projection<'a>);

impl Kernel for Product<'_> {
    fn run<S: Simd>(self) {
        let Self(
            Pass {
                input,
                pairs,
                runs: [runs, _],
                output,
            },
            matrix,
        ) = self;
        let (threads, output) = (runs.threads(), Shared(output.as_mut_ptr()));
        let (stage, phase) = (
            &Stage::new::<S>(matrix, input.rows_for::<S>(matrix)),
            &Phase::new(pairs, matrix.rows, runs),
        );
        team::run(threads, |member| {
            TILES.with_borrow_mut(|tiles| {
                // SAFETY: the pairs were checked.
                compiled!(S, unsafe {
                    stage.finish(
                        pairs,
                        phase,
                        member,
                        |index| pairs.all[index].input,
                        &mut tiles[0],
                        output,
                    )
                })
            })
        });
    }
}

/// The buffer is for the hidden rows.
pub(crate) struct Experts<'a>(pub Pass<'a>, pub &'a Layer<'a>, pub &'a mut Buffer);

impl Kernel for Experts<'_> {
    fn run<S: Simd>(self) {
        let Self(
            Pass {
                input,
                pairs,
                runs: [first, second],
                output,
            },
            layer,
            hidden,
        ) = self;
        let (threads, output) = (first.threads(), Shared(output.as_mut_ptr()));
        let hidden = hidden.rows(
            layer.down.format.product::<S>().1,
            layer.down.columns,
            pairs.all.len(),
        );
        let mut stage = |matrix| Stage::new::<S>(matrix, input.rows_for::<S>(matrix));
        let (gate, up) = (&layer.gate.as_ref().map(&mut stage), &stage(&layer.up));
        let down = &Stage::new::<S>(&layer.down, hidden);
        let (first, second) = (
            &Phase::new(pairs, layer.down.columns, first),
            &Phase::new(pairs, layer.down.rows, second),
        );

        team::run(threads, |member| {
            TILES.with_borrow_mut(|tiles| {
                compiled!(S, {
                    let [gates, ups] = &mut **tiles;
                    first.work(
                        member,
                        #[inline(always)]
                        |indices, rows| {
                            let own = &pairs.all[indices.clone()];
                            let (gates, ups) = (&mut gates[..own.len()], &mut ups[..own.len()]);
                            let inputs = own.iter().map(|pair| pair.input);
                            // SAFETY: the pairs were checked. `hidden` has a row for each, and this group of
                            // these rows is this task's alone.
                            unsafe {
                                match gate {
                                    Some(gate) => {
                                        gate.project(own[0].expert, &rows, inputs.clone(), gates)
                                    }
                                    None => gates.fill(Products([0.0; GROUP])),
                                }
                                up.project(own[0].expert, &rows, inputs, ups);
                                layer.activation.apply::<S>(gates, ups);
                                for (index, values) in indices.zip(ups) {
                                    if rows.len() < GROUP {
                                        values.0[rows.len()..].fill(0.0);
                                    }
                                    hidden.store::<S>(index, rows.start / GROUP, &values.0);
                                }
                            }
                        },
                    );
                    member.meet();
                    // SAFETY: as above, and `hidden` is whole.
                    unsafe { down.finish(pairs, second, member, |index| index, ups, output) };
                })
            })
        });
    }
}
