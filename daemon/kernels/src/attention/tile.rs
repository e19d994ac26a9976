//! What the wide and the narrow kernel are given for one work item.

use std::ops::Range;

use super::softmax::Partial;
use crate::simd::CACHE_LINE;

/// Queries that are computed together.
#[derive(Clone, Debug)]
pub(super) struct Tile {
    pub tokens: Range<usize>,
    pub heads: Range<usize>,
    pub is_wide: bool,
}

/// The keys of one item. The first `plain` are seen by all its tokens, with no bias.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub positions: &'a [u32],
    pub plain: usize,
}

/// Takes what a token's head has gathered.
pub(super) type Emit<'a> = &'a mut dyn FnMut(usize, usize, Partial);

/// Cuts buffers of these lengths out of `memory`, each at the start of a cache line.
pub(super) fn carve<const N: usize>(memory: &mut Vec<f32>, lengths: [usize; N]) -> [&mut [f32]; N] {
    const LINE: usize = CACHE_LINE / size_of::<f32>();
    let needed = LINE
        + lengths
            .iter()
            .map(|length| length.next_multiple_of(LINE))
            .sum::<usize>();
    memory.resize(needed.max(memory.len()), 0.0);
    let start = memory.as_ptr().align_offset(CACHE_LINE);
    let mut rest = &mut memory[start..];
    lengths.map(|length| {
        &mut rest
            .split_off_mut(..length.next_multiple_of(LINE))
            .expect("there is room")[..length]
    })
}
