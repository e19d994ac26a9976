//! The gated delta rule, which takes attention's place in most layers of Qwen's hybrids and Kimi's.
//!
//! A head's state has a row for each of its values, and no row depends on another. So a work item
//! keeps a few rows in the L1 cache, and takes them through all tokens with one write for each.

use std::f32::consts::LOG2_E;

use crate::Heads;
use crate::formats::F32;
use crate::product::float::{ROWS, dots};
use crate::simd::{Floats, Kernel, MOST_LANES, Simd, compiled, each};
use crate::team::{self, Shared};

const ITEM_ROWS: usize = 32;
const WIDEST: usize = 256;

/// For each token: `state *= exp(decay)`, `state += beta * (value - state · key) ⊗ key`, and the
/// result is `state · query / sqrt(width)`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet<'a> {
    /// With fewer heads than the values have, these repeat.
    pub queries: Heads<'a, f32>,
    pub keys: Heads<'a, f32>,
    pub values: Heads<'a, f32>,
    /// One for a head, or one for each of its key's columns.
    pub decays: Heads<'a, f32>,
    pub betas: Heads<'a, f32>,
    /// Before the first token: a square for each head.
    pub state: &'a [f32],
}

impl DeltaNet<'_> {
    pub fn supports(width: usize) -> bool {
        width <= WIDEST && width.is_multiple_of(ITEM_ROWS.max(MOST_LANES))
    }
}

pub(crate) struct Advance<'a> {
    pub net: &'a DeltaNet<'a>,
    pub threads: usize,
    pub output: &'a mut [f32],
    pub state: &'a mut [f32],
}

impl Kernel for Advance<'_> {
    fn run<S: Simd>(self) {
        let (net, values) = (self.net, self.net.values);
        let (width, positions, count) = (values.width, values.positions, values.count);
        assert!(DeltaNet::supports(width) && self.output.len() == positions * count * width);
        assert!(self.state.len() == count * width * width && net.state.len() == self.state.len());
        let output = Shared(self.output.as_mut_ptr());
        let state = Shared(self.state.as_mut_ptr());
        let items = count * width / ITEM_ROWS;
        team::for_each(self.threads, positions * net.state.len(), items, |item| {
            // Counted over all heads.
            let row = item * ITEM_ROWS;
            let (cells, after) = (ITEM_ROWS * width, state.at(row * width));
            let mut before = net.state[row * width..][..cells].as_ptr();
            for token in 0..positions {
                // SAFETY: these rows of the state and of the results exist, and are this item's.
                unsafe {
                    let results = &mut *output.at(token * count * width + row).cast();
                    compiled!(
                        S,
                        advance_rows::<S>(net, token, row, before, after, results)
                    );
                }
                before = after;
            }
        });
    }
}

/// Takes an item's rows through one token.
///
/// # Safety
/// Its rows can be read at `before` and written at `after`, which may be the same.
#[inline(always)]
unsafe fn advance_rows<S: Simd>(
    net: &DeltaNet,
    token: usize,
    row: usize,
    before: *const f32,
    after: *mut f32,
    results: &mut [f32; ITEM_ROWS],
) {
    let (width, head) = (net.values.width, row / net.values.width);
    let key = &net.keys.from(token, head % net.keys.count)[..width];
    let query = &net.queries.from(token, head % net.queries.count)[..width];
    let decays = &net.decays.from(token, head)[..net.decays.width];
    let beta = net.betas.from(token, head)[0];
    let values = &net.values.from(token, head)[row % width..][..ITEM_ROWS];

    // The decay goes onto the key and the query, so that the state is read once for both.
    let [mut kept, mut faded_key, mut faded_query] = [[0.0; WIDEST]; 3];
    let (mut overlap, mut retained) = (Floats::<S>::all(0.0), Floats::all(0.0));
    for vector in 0..width / S::LANES {
        let column = vector * S::LANES;
        if column < decays.len() {
            let decay = if decays.len() == 1 {
                Floats::all(decays[0])
            } else {
                Floats::load(&decays[column..])
            };
            let power = (decay * LOG2_E).clamp(f32::NEG_INFINITY, 126.0);
            retained = power.unless_below(power, -80.0, -127.0).exp2();
        }
        let (key, query) = (Floats::load(&key[column..]), Floats::load(&query[column..]));
        retained.store(&mut kept[column..]);
        (key * retained).store(&mut faded_key[column..]);
        (query * retained).store(&mut faded_query[column..]);
        overlap = key.mul_add(query, overlap);
    }
    let ([overlap, ..], scale) = (Floats::sums([overlap; 4]), (width as f32).sqrt().recip());

    let mut deltas = [0.0; ITEM_ROWS];
    for first in (0..ITEM_ROWS).step_by(ROWS) {
        let rows = each!(row in ROWS => before.wrapping_add((first + row) * width).cast());
        // SAFETY: the caller's promise, and the width is whole vectors.
        let [recalled, read] = unsafe {
            dots::<S, F32, 2>(
                rows,
                [faded_key.as_ptr(), faded_query.as_ptr()],
                width,
                None,
            )
        };
        each!(row in ROWS => {
            deltas[first + row] = (values[first + row] - recalled[row]) * beta;
            results[first + row] = deltas[first + row].mul_add(overlap, read[row]) * scale;
        });
    }
    for first in (0..ITEM_ROWS).step_by(ROWS) {
        let deltas = each!(row in ROWS => Floats::<S>::all(deltas[first + row]));
        let columns = key.chunks_exact(S::LANES).zip(kept.chunks_exact(S::LANES));
        for (vector, (key, kept)) in columns.enumerate() {
            let (key, kept) = (Floats::load(key), Floats::load(kept));
            // SAFETY: the caller's promise.
            each!(row in ROWS => unsafe {
                let cell = (first + row) * width + vector * S::LANES;
                let faded = Floats(S::load(before.add(cell))) * kept;
                S::store(after.add(cell), deltas[row].mul_add(key, faded).0);
            });
        }
    }
}
