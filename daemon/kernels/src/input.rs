//! Converts a product's input to the form that its kernel takes.

use crate::rows::{Buffer, Form, Rows};
use crate::simd::{Kernel, Simd, compiled};
use crate::{Format, Heads, Projection, team};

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
    pub(crate) fn rows_for<S: Simd>(&mut self, matrix: &Projection) -> Rows {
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
            team::for_each(self.threads, to.rows * to.columns, to.rows, |row| {
                let values = &from.from(row % from.positions, row / from.positions)[..from.width];
                // SAFETY: the buffer has this row, which is this item's alone.
                compiled!(S, unsafe { rows.store_row::<S>(row, values) })
            });
        }
    }
}
