//! The ring of memory that uploads of unregistered experts pass through.

use std::ops::Range;

use memmap2::MmapMut;

/// The largest single copy. A longer one would delay the small copies of decoding behind it.
pub const MAX_COPY: usize = 1 << 20;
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

    /// Copies `bytes` in. Where the ring starts over, `drain` first waits for the earlier copies.
    pub(crate) fn stage(&mut self, bytes: &[u8], drain: impl FnOnce()) -> &[u8] {
        if self.used + bytes.len() > self.memory.len() {
            drain();
            self.used = 0;
        }
        let room = &mut self.memory[self.used..][..bytes.len()];
        self.used += bytes.len().next_multiple_of(ALIGNMENT);
        room.copy_from_slice(bytes);
        room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_drains_before_it_overwrites_a_copy() {
        let (mut staging, bytes) = (Staging::new(2 * MAX_COPY).unwrap(), vec![7; MAX_COPY]);
        let mut drained_before = Vec::new();
        for index in 0..5 {
            assert_eq!(staging.stage(&bytes, || drained_before.push(index)), bytes);
        }
        assert_eq!(drained_before, [2, 4]);
    }
}
