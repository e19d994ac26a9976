//! What the fuzz targets share.

use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Runs a reader, and panics if it takes memory out of proportion to the input.
///
/// A parsed value can be about a hundred times its text, and a file's buffer has a fixed size.
pub fn in_proportion<T>(input: &[u8], read: impl FnOnce() -> T) -> T {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let result = read();
    let (used, given) = (HEAP.peak_usage() - before, input.len());
    assert!(
        used <= (128 << 10) + 256 * given,
        "{used} bytes of memory for {given} of input"
    );
    result
}

/// Puts `bytes` into a mutator's buffer, as far as they fit, and gives their length.
pub fn replace(buffer: &mut [u8], bytes: &[u8]) -> usize {
    let length = bytes.len().min(buffer.len());
    buffer[..length].copy_from_slice(&bytes[..length]);
    length
}
