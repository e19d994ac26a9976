//! What attention is computed from.

use super::cache::KvCache;
use crate::Heads;

/// `softmax(cap(scale * queries · keys) + mask) · values`
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub queries: Heads<'a, f32>,
    /// Each head serves an equal run of the queries' heads.
    pub keys: KvCache<'a>,
    pub values: KvCache<'a>,
    /// A row of 16-bit floats for each query's position. Minus infinity hides a key.
    pub mask: &'a [u16],
    pub mask_stride: usize,
    pub scale: f32,
    /// Makes each score `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// For each head, a score that takes part in the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

impl Attention<'_> {
    #[inline]
    pub(super) fn is_valid(&self) -> bool {
        let (queries, keys, values) = (self.queries, self.keys.heads, self.values.heads);
        (queries.has_rows_of(queries.width) && self.keys.is_valid() && self.values.is_valid())
            && (keys.positions, keys.count, keys.width)
                == (values.positions, values.count, queries.width)
            && queries.count.is_multiple_of(keys.count)
    }

    /// How many of the queries' heads share one of the cache's.
    #[inline]
    pub(super) fn sharing(&self) -> usize {
        self.queries.count / self.keys.heads.count
    }

    #[inline(always)]
    pub(super) fn biases(&self, token: usize) -> &[u16] {
        &self.mask[token * self.mask_stride..][..self.keys.heads.positions]
    }
}
