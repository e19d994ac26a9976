//! Reads keys and values from the KV cache.

use std::ops::Range;

use crate::formats::{F16, Float};
use crate::rows::GROUP;
use crate::simd::{CACHE_LINE, Floats, MOST_LANES, Simd, Words, compiled};
use crate::{Format, Heads};

/// The keys or the values of one layer.
#[derive(Clone, Copy, Debug)]
pub struct KvCache<'a> {
    pub format: Format,
    pub heads: Heads<'a, u8>,
}

impl KvCache<'_> {
    pub const FORMATS: [Format; 3] = [Format::F16, Format::Q8_0, Format::Q4_0];

    pub(super) fn is_valid(&self) -> bool {
        Self::FORMATS.contains(&self.format)
            && self.heads.width.is_multiple_of(self.format.block().0)
            && self.heads.has_rows_of(self.row_bytes())
    }

    #[inline(always)]
    pub(super) fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.heads.width)
    }

    /// How far apart [`Self::widen`] puts rows: whole vectors, and no large power of two, which
    /// would crowd them into a few of the cache's sets.
    #[inline(always)]
    pub(super) fn widened_stride(&self) -> usize {
        (self.heads.width.div_ceil(MOST_LANES) | 1) * MOST_LANES
    }

    /// Whether its rows are the first columns of the other's, as latent attention's values are.
    pub(super) fn is_part_of(&self, other: &Self) -> bool {
        let place = |Self { format, heads }: &Self| {
            (
                *format,
                heads.data.as_ptr(),
                heads.position_stride,
                heads.head_stride,
            )
        };
        place(self) == place(other) && self.heads.width <= other.heads.width
    }

    /// Writes one head's rows at these positions as floats, with zeros up to a whole vector.
    pub(super) fn widen<S: Simd>(&self, positions: &[u32], head: usize, to: &mut [f32]) {
        let (format, row_bytes, width) = (self.format, self.row_bytes(), self.heads.width);
        let rows = positions
            .iter()
            .zip(to.chunks_exact_mut(self.widened_stride()));
        compiled!(
            S,
            for (&position, to) in rows {
                let row = &self.heads.from(position as usize, head)[..row_bytes];
                match format {
                    Format::F16 => halves::<S>(row, to),
                    Format::Q8_0 => blocks::<S, 34>(row, &mut to[..width]),
                    _ => blocks::<S, 18>(row, &mut to[..width]),
                }
            }
        )
    }
}

#[inline(always)]
fn halves<S: Simd>(row: &[u8], to: &mut [f32]) {
    let vectors = row.chunks_exact(2 * S::LANES);
    let (rest, whole) = (vectors.remainder(), vectors.len() * S::LANES);
    for (from, to) in vectors.zip(to.chunks_exact_mut(S::LANES)) {
        // SAFETY: the chunk has a vector's values.
        unsafe { F16::load::<S>(from.as_ptr(), 0) }.store(to);
    }
    if !rest.is_empty() {
        let mut padded = [0; 2 * MOST_LANES];
        padded[..rest.len()].copy_from_slice(rest);
        // SAFETY: so has the copy.
        unsafe { F16::load::<S>(padded.as_ptr(), 0) }.store(&mut to[whole..]);
    }
}

/// A block of Q8_0 or of Q4_0, told apart by their bytes.
#[inline(always)]
fn blocks<S: Simd, const BYTES: usize>(row: &[u8], to: &mut [f32]) {
    for (block, to) in row
        .as_chunks::<BYTES>()
        .0
        .iter()
        .zip(to.as_chunks_mut::<GROUP>().0)
    {
        let scale = Floats::<S>(S::half(u16::from_le_bytes([block[0], block[1]])));
        for vector in 0..GROUP / S::LANES {
            let first = vector * S::LANES;
            // SAFETY: the block has 16 or 32 bytes of values, which are whole vectors.
            let bytes =
                Words::<S>(unsafe { S::load_i8(block[2 + first % (BYTES - 2)..].as_ptr().cast()) });
            let values = match BYTES - 2 {
                GROUP => bytes.floats(),
                _ => ((bytes >> (first / 16 * 4)) & 15).floats() - 8.0,
            };
            (values * scale).store(&mut to[first..]);
        }
    }
}

/// Prefetches the rows that are read next, a line at a time and in the order in which they lie.
/// One head's rows are too far apart for the CPU to foresee.
pub(super) struct KvPrefetcher<'a> {
    positions: std::slice::Iter<'a, u32>,
    first: *const u8,
    stride: usize,
    /// The bytes that are wanted of each position.
    span: usize,
    lines_at_once: usize,
    line: *const u8,
    end: *const u8,
}

impl<'a> KvPrefetcher<'a> {
    /// Each [`Self::fetch`] prefetches `pace` bytes, or a little more.
    #[inline(always)]
    pub(super) fn new(
        cache: &KvCache,
        positions: &'a [u32],
        heads: Range<usize>,
        pace: usize,
    ) -> Self {
        let first = cache.heads.from(0, heads.start).as_ptr();
        Self {
            positions: positions.iter(),
            first,
            stride: cache.heads.position_stride,
            span: (heads.len() - 1) * cache.heads.head_stride + cache.row_bytes(),
            lines_at_once: pace.div_ceil(CACHE_LINE),
            line: first,
            end: first,
        }
    }

    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&mut self) {
        for _ in 0..self.lines_at_once {
            if self.line >= self.end {
                let Some(&position) = self.positions.next() else {
                    return;
                };
                let row = self.first.wrapping_add(position as usize * self.stride);
                (self.line, self.end) = (
                    row.map_addr(|at| at & !(CACHE_LINE - 1)),
                    row.wrapping_add(self.span),
                );
            }
            S::prefetch(self.line);
            self.line = self.line.wrapping_add(CACHE_LINE);
        }
    }
}
