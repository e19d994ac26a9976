//! What all weight types have in common.

pub(crate) trait BlockSize {
    /// The values and the bytes of one of the file's blocks.
    const BLOCK: (usize, usize);
}
