//! The ring of memory that uploads of unregistered experts pass through.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Instant;

use memmap2::MmapMut;

/// The largest single copy. A longer one would delay the small copies of decoding behind it.
pub const PIECE: usize = 1 << 20;
const ALIGNMENT: usize = 64;

#[derive(Debug)]
pub(crate) struct Staging {
    memory: MmapMut,
    used: usize,
    fill: Fill,
}

type Fill = fn(&mut [u8], &[u8]);

impl Staging {
    pub(crate) fn new(bytes: usize) -> std::io::Result<Self> {
        static FASTEST: LazyLock<Fill> = LazyLock::new(fastest_fill);
        Ok(Self {
            memory: MmapMut::map_anon(bytes)?,
            used: 0,
            fill: *FASTEST,
        })
    }

    pub(crate) fn pages(&self) -> Range<usize> {
        let start = self.memory.as_ptr() as usize;
        start..start + self.memory.len()
    }

    /// Copies in a piece. Where the ring starts over, `drain` first waits for the earlier ones.
    pub(crate) fn stage(&mut self, piece: &[u8], drain: impl FnOnce()) -> &[u8] {
        if self.used + piece.len() > self.memory.len() {
            drain();
            self.used = 0;
        }
        let room = &mut self.memory[self.used..][..piece.len()];
        self.used += piece.len().next_multiple_of(ALIGNMENT);
        (self.fill)(room, piece);
        room
    }
}

/// Streaming stores spare the cache and a read of each line, but some CPUs are faster without.
fn fastest_fill() -> Fill {
    const RING: usize = 8 * PIECE;
    let (source, mut ring) = (vec![1; 2 * RING], vec![2; RING]);
    let mut time = |fill: &Fill| {
        let mut once = |_| {
            let start = Instant::now();
            for (index, piece) in source.chunks(PIECE).enumerate() {
                fill(&mut ring[index * PIECE % RING..][..PIECE], piece);
            }
            std::hint::black_box(&ring);
            start.elapsed()
        };
        (0..3).map(&mut once).min()
    };
    let fills: [Fill; 2] = [<[u8]>::copy_from_slice, fill_streaming];
    fills
        .into_iter()
        .min_by_key(&mut time)
        .expect("two to choose from")
}

#[cfg(target_arch = "x86_64")]
fn fill_streaming(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    // SAFETY: any 16 bytes are a valid `__m128i`.
    let (head, vectors, tail) = unsafe { to.align_to_mut::<__m128i>() };
    let (from_head, rest) = from.split_at(head.len());
    let (from_vectors, from_tail) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: every x86-64 has SSE2. Each store is aligned, each load has its 16 bytes, and the
    // fence comes before anything else reads the memory.
    unsafe {
        for (vector, bytes) in vectors.iter_mut().zip(from_vectors.chunks_exact(16)) {
            _mm_stream_si128(vector, _mm_loadu_si128(bytes.as_ptr().cast()));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn fill_streaming(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_stores_copy_any_length_at_any_alignment() {
        let source: Vec<u8> = (1..=200).collect();
        for (offset, length) in
            (0..17).flat_map(|offset| (0..100).map(move |length| (offset, length)))
        {
            let (mut streamed, mut expected) = ([0; 128], [0; 128]);
            fill_streaming(&mut streamed[offset..][..length], &source[3..][..length]);
            expected[offset..][..length].copy_from_slice(&source[3..][..length]);
            assert_eq!(streamed, expected);
        }
    }

    #[test]
    fn the_ring_drains_before_it_overwrites_a_piece() {
        let (mut staging, piece) = (Staging::new(2 * PIECE).unwrap(), vec![7; PIECE]);
        let mut drained_before = Vec::new();
        for index in 0..5 {
            assert_eq!(staging.stage(&piece, || drained_before.push(index)), piece);
        }
        assert_eq!(drained_before, [2, 4]);
    }
}
