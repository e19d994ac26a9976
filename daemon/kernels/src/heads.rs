//! Rows that lie at two strides, as the engine's views of activations and of the KV cache do.

/// A row of `width` values for each head at each position.
#[derive(Clone, Copy, Debug)]
pub struct Heads<'a, T> {
    pub data: &'a [T],
    pub width: usize,
    pub positions: usize,
    pub count: usize,
    /// In elements of `data`.
    pub position_stride: usize,
    pub head_stride: usize,
}

impl<'a, T> Heads<'a, T> {
    /// Rows of one head, one after another.
    pub fn rows(data: &'a [T], width: usize) -> Self {
        Self {
            data,
            width,
            positions: data.len() / width,
            count: 1,
            position_stride: width,
            head_stride: 0,
        }
    }

    /// `data` from the start of a row.
    #[inline(always)]
    pub(crate) fn from(&self, position: usize, head: usize) -> &'a [T] {
        &self.data[position * self.position_stride + head * self.head_stride..]
    }

    /// Whether it has rows, and `data` has this many elements for each.
    pub(crate) fn has_rows_of(&self, length: usize) -> bool {
        let last =
            || (self.positions - 1) * self.position_stride + (self.count - 1) * self.head_stride;
        self.positions > 0 && self.count > 0 && length > 0 && last() + length <= self.data.len()
    }
}
