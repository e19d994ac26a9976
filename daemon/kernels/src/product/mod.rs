//! Rows of weights times rows of activations.
//!
//! Each product's sums are made in the same order for one token as for many.

pub(crate) mod float;
pub(crate) mod integer;

use crate::rows::GROUP;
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
    /// The weights that are used next, which are only prefetched.
    pub next: *const u8,
}

impl Weights<'_> {
    /// From this many bytes after the first, going on into the next weights.
    #[inline(always)]
    pub(crate) fn ahead(&self, offset: usize) -> Prefetcher {
        Prefetcher(match offset.checked_sub(self.bytes.len()) {
            Some(offset) => self.next.wrapping_add(offset),
            None => self.bytes.as_ptr().wrapping_add(offset),
        })
    }
}

/// How far ahead of their use weights are prefetched, at least, in bytes.
const LEAD: usize = 4096;

/// Multiplies the weights of one or two strips by each token's activations. The first strip's
/// products come first.
///
/// # Safety
/// Each token points to a row of as many columns, in the product's form.
pub(crate) type Multiply = unsafe fn(&[Weights], &[*const u8], &mut [Products]);

/// Moves through the weights in the order of their addresses, in whatever order they are
/// used, and unlike the CPU's own prefetcher it does not stop at the end of a page.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher(pub *const u8);

impl Prefetcher {
    #[inline(always)]
    pub(crate) fn fetch<S: Simd>(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            S::prefetch(self.0.wrapping_add(line * CACHE_LINE));
        }
        self.0 = self.0.wrapping_add(bytes);
    }
}
