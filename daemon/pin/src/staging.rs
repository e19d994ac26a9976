//! The ring of memory that uploads of unregistered experts pass through.

use std::ops::Range;

use memmap2::MmapMut;

/// The largest single copy. A longer one would delay the small copies of decoding behind it.
pub const PIECE: usize = 1 << 20;
const ALIGNMENT: usize = 64;

#[derive(Debug)]
pub(crate) struct Staging {
    memory: MmapMut,
    used: usize,
}

impl Staging {
    pub(crate) fn new(bytes: usize) -> std::io::Result<Self> {
        Ok(Self {
            memory: MmapMut::map_anon(bytes)?,
            used: 0,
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
        room.copy_from_slice(piece);
        room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
