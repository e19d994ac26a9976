//! What the kernels are told about one layer's attention.

/// A row of `width` values for each head at each position.
#[derive(Clone, Copy, Debug)]
pub struct Heads<'a, T> {
    pub data: &'a [T],
    pub width: usize,
    pub positions: usize,
    pub count: usize,
    /// In values.
    pub position_stride: usize,
    pub head_stride: usize,
}

impl<T> Heads<'_, T> {
    fn is_valid(&self) -> bool {
        let end = || {
            (self.positions - 1) * self.position_stride
                + (self.count - 1) * self.head_stride
                + self.width
        };
        self.positions > 0
            && self.count > 0
            && self.width.is_multiple_of(8)
            && end() <= self.data.len()
    }
}

/// `softmax(scale * queries · keys + mask) · values`. A `u16` is a 16-bit float.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub queries: Heads<'a, f32>,
    /// Each serves an equal run of the queries' heads.
    pub keys: Heads<'a, u16>,
    pub values: Heads<'a, u16>,
    /// A row for each query's position. Minus infinity hides a key, which is then never read.
    pub mask: &'a [u16],
    pub mask_stride: usize,
    pub scale: f32,
    /// For each head, a score that takes part in the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

impl Attention<'_> {
    pub(crate) fn is_valid(&self) -> bool {
        let Self {
            queries,
            keys,
            values,
            ..
        } = self;
        (queries.is_valid() && keys.is_valid() && values.is_valid())
            && (keys.positions, keys.count, keys.width)
                == (values.positions, values.count, queries.width)
            && queries.count.is_multiple_of(keys.count)
    }
}
