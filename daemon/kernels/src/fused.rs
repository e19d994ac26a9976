//! One layer's experts, in one parallel region with one barrier. A plain product is its last phase.

use std::cell::RefCell;

use crate::activation::Values;
use crate::input::{Buffer, GROUP, Input};
use crate::pairs::{Pairs, Phase};
use crate::product::{Products, TILE_TOKENS};
use crate::simd::{Kernel, Simd, compiled};
use crate::stage::Stage;
use crate::team::{self, Member, Runs, Shared};
use crate::{Layer, Projection};

/// What both kinds of pass work with. The pairs have been checked against input and output.
pub(crate) struct Pass<'a> {
    pub input: &'a mut Input,
    pub pairs: &'a Pairs,
    pub runs: &'a mut [Runs; 2],
    pub output: &'a mut [f32],
}

struct Scratch {
    gates: [Products; TILE_TOKENS],
    products: [Products; TILE_TOKENS],
    values: Values,
}

const ZEROS: Products = Products([0.0; GROUP]);

/// Runs `work` on each thread, with that thread's scratch.
fn on_team(threads: usize, work: impl Fn(&Member, &mut Scratch) + Sync) {
    thread_local! {
        static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(Box::new(Scratch {
            gates: [ZEROS; _],
            products: [ZEROS; _],
            values: [[ZEROS; _]; _],
        }));
    }
    team::run(threads, |member| {
        SCRATCH.with_borrow_mut(|scratch| work(member, scratch))
    });
}

pub(crate) struct Product<'a>(pub Pass<'a>, pub &'a Projection<'a>);

impl Kernel for Product<'_> {
    fn run<S: Simd>(self) {
        let Self(pass, matrix) = self;
        let (threads, output) = (pass.runs[0].threads(), Shared(pass.output.as_mut_ptr()));
        let stage = &Stage::new::<S>(matrix, pass.input.rows_for::<S>(matrix));
        let phase = &Phase::new(pass.pairs, matrix.rows, &mut pass.runs[0]);
        on_team(threads, |member, scratch| {
            compiled!(
                S,
                phase.each_piece(
                    member,
                    #[inline(always)]
                    |piece| {
                        let products = piece.room(&mut scratch.products);
                        // SAFETY: the pairs were checked, and no two pieces overlap.
                        unsafe {
                            stage.project(piece, piece.inputs(), None, products);
                            stage.deliver(piece, products, output);
                        }
                    }
                )
            )
        });
    }
}

/// The buffer is for the hidden rows.
pub(crate) struct Experts<'a>(pub Pass<'a>, pub &'a Layer<'a>, pub &'a mut Buffer);

impl Kernel for Experts<'_> {
    fn run<S: Simd>(self) {
        let Self(pass, layer, hidden) = self;
        let (threads, output) = (pass.runs[0].threads(), Shared(pass.output.as_mut_ptr()));
        let (_, form) = layer.down.format.product::<S>();
        let hidden = hidden.rows(form, layer.down.columns, pass.pairs.len());
        let mut stage = |matrix| Stage::new::<S>(matrix, pass.input.rows_for::<S>(matrix));
        let (gate, up) = (&layer.gate.as_ref().map(&mut stage), &stage(&layer.up));
        let down = &Stage::new::<S>(&layer.down, hidden);
        let [first, second] = pass.runs;
        let first = &Phase::new(pass.pairs, layer.down.columns, first);
        let second = &Phase::new(pass.pairs, layer.down.rows, second);

        on_team(threads, |member, scratch| {
            let then = second.first_of(member).map(|start| down.addresses(start));
            compiled!(S, {
                first.each_piece(
                    member,
                    #[inline(always)]
                    |piece| {
                        let gates = piece.room(&mut scratch.gates);
                        let ups = piece.room(&mut scratch.products);
                        // SAFETY: the pairs were checked. `hidden` has a row for each, and no two
                        // pieces overlap.
                        unsafe {
                            match gate {
                                Some(gate) => gate.project(piece, piece.inputs(), None, gates),
                                None => gates.fill(ZEROS),
                            }
                            up.project(piece, piece.inputs(), then, ups);
                            layer.activation.apply::<S>(gates, ups, &mut scratch.values);
                            for (rows, ups) in piece.by_group(ups) {
                                for (index, values) in piece.indices().zip(ups) {
                                    if rows.len() < GROUP {
                                        values.0[rows.len()..].fill(0.0);
                                    }
                                    hidden.store::<S>(index, rows.start / GROUP, &values.0);
                                }
                            }
                        }
                    },
                );
                member.meet();
                second.each_piece(
                    member,
                    #[inline(always)]
                    |piece| {
                        let products = piece.room(&mut scratch.products);
                        // SAFETY: as above, and `hidden` is whole.
                        unsafe {
                            down.project(piece, piece.indices(), None, products);
                            down.deliver(piece, products, output);
                        }
                    },
                );
            })
        });
    }
}
