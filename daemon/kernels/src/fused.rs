//! One layer's experts, in one parallel region with one barrier. Also a plain product.

use std::cell::RefCell;

use crate::activation::OpResults;
use crate::assignments::{Assignments, Tiling};
use crate::input::Input;
use crate::matmul::Matmul;
use crate::product::{Products, TILE_TOKENS};
use crate::rows::{Buffer, GROUP};
use crate::simd::{Kernel, Simd, compiled};
use crate::team::{self, Member, Shared, ThreadQueues};
use crate::{ExpertLayer, Projection};

/// What both kinds of pass work with. The assignments have been checked against input and output.
pub(crate) struct Pass<'a> {
    pub input: &'a mut Input,
    pub assignments: &'a Assignments,
    pub queues: &'a mut [ThreadQueues; 2],
    pub output: &'a mut [f32],
}

struct Scratch {
    gates: [Products; TILE_TOKENS],
    products: [Products; TILE_TOKENS],
    values: OpResults,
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
        let (threads, output) = (pass.queues[0].threads(), Shared(pass.output.as_mut_ptr()));
        let matmul = &Matmul::new::<S>(matrix, pass.input.rows_for::<S>(matrix));
        let tiling = &Tiling::new(pass.assignments, matrix.rows, &mut pass.queues[0]);
        on_team(threads, |member, scratch| {
            compiled!(
                S,
                tiling.each_panel(
                    member,
                    #[inline(always)]
                    |panel| {
                        let products = panel.room(&mut scratch.products);
                        // SAFETY: the assignments were checked, and no two panels overlap.
                        unsafe {
                            matmul.project(panel, panel.inputs(), None, products);
                            matmul.write_output(panel, products, output);
                        }
                    }
                )
            )
        });
    }
}

/// The buffer is for the hidden rows.
pub(crate) struct Experts<'a>(pub Pass<'a>, pub &'a ExpertLayer<'a>, pub &'a mut Buffer);

impl Kernel for Experts<'_> {
    fn run<S: Simd>(self) {
        let Self(pass, layer, hidden) = self;
        let (threads, output) = (pass.queues[0].threads(), Shared(pass.output.as_mut_ptr()));
        let (_, form) = layer.down.format.product::<S>();
        let hidden = hidden.rows(form, layer.down.columns, pass.assignments.len());
        let mut matmul = |matrix| Matmul::new::<S>(matrix, pass.input.rows_for::<S>(matrix));
        let (gate, up) = (&layer.gate.as_ref().map(&mut matmul), &matmul(&layer.up));
        let down = &Matmul::new::<S>(&layer.down, hidden);
        let [first, second] = pass.queues;
        let first = &Tiling::new(pass.assignments, layer.down.columns, first);
        let second = &Tiling::new(pass.assignments, layer.down.rows, second);

        on_team(threads, |member, scratch| {
            let then = second.first_of(member).map(|start| down.addresses(start));
            compiled!(S, {
                first.each_panel(
                    member,
                    #[inline(always)]
                    |panel| {
                        let gates = panel.room(&mut scratch.gates);
                        let ups = panel.room(&mut scratch.products);
                        // SAFETY: the assignments were checked. `hidden` has a row for each, and
                        // no two panels overlap.
                        unsafe {
                            match gate {
                                Some(gate) => gate.project(panel, panel.inputs(), None, gates),
                                None => gates.fill(ZEROS),
                            }
                            up.project(panel, panel.inputs(), then, ups);
                            layer.activation.apply::<S>(gates, ups, &mut scratch.values);
                            for (rows, ups) in panel.by_group(ups) {
                                for (index, values) in panel.indices().zip(ups) {
                                    if rows.len() < GROUP {
                                        values.0[rows.len()..].fill(0.0);
                                    }
                                    hidden.store::<S>(index, rows.start / GROUP, &values.0);
                                }
                            }
                        }
                    },
                );
                member.barrier();
                second.each_panel(
                    member,
                    #[inline(always)]
                    |panel| {
                        let products = panel.room(&mut scratch.products);
                        // SAFETY: as above, and `hidden` is whole.
                        unsafe {
                            down.project(panel, panel.indices(), None, products);
                            down.write_output(panel, products, output);
                        }
                    },
                );
            })
        });
    }
}
