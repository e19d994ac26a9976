//! Rows of weights times rows of activations.
//!
//! Each product's sums are made in the same order for one token as for many.

pub(crate) mod float;
pub(crate) mod integer;

use crate::input::GROUP;
use crate::simd::{CACHE_LINE, MOST_LANES, Simd};

/// The tokens that share one unpacking of the weights.
pub(crate) const TILE_TOKENS: usize = 128;
/// A product takes rows in multiples of this.
pub(crate) const TILE_ROWS: usize = MOST_LANES;

/// One token's products with a run of rows.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Products(pub [f32; GROUP]);

/// Up to [`GROUP`] rows.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'w> {
    pub bytes: &'w [u8],
    pub columns: usize,
    /// Those that are used after them, which are only asked for.
    pub next: *const u8,
}

impl Weights<'_> {
    /// From this many bytes after the first, going on into the next weights.
    #[inline(always)]
    pub(crate) fn ahead(&self, offset: usize) -> Ahead {
        Ahead(match offset.checked_sub(self.bytes.len()) {
            Some(offset) => self.next.wrapping_add(offset),
            None => self.bytes.as_ptr().wrapping_add(offset),
        })
    }
}

/// How far ahead of their use weights are asked for, at least, in bytes.
const LEAD: usize = 4096;

/// Multiplies the weights of one or two streams by each token's activations. The first stream's
/// products come first.
///
/// # Safety
/// Each token points to a row of as many columns, in the product's form.
pub(crate) type Multiply = unsafe fn(&[Weights], &[*const u8], &mut [Products]);

/// Asks for weights before they are used. It moves through memory in order, in whatever order
/// they are used, and unlike the CPU's own prefetcher it does not stop at the end of a page.
#[derive(Clone, Copy)]
pub(crate) struct Ahead(pub *const u8);

impl Ahead {
    #[inline(always)]
    pub(crate) fn fetch<S: Simd>(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            S::prefetch(self.0.wrapping_add(line * CACHE_LINE));
        }
        self.0 = self.0.wrapping_add(bytes);
    }
}
