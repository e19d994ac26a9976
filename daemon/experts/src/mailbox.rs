//! The host's end of a device's queued copies.

use berth_ggml::{Buffer, Device};

use crate::Result;

const CACHE_LINE: usize = 64;

/// Hands out memory that stays in place until [`Self::clear`].
pub(crate) struct Mailbox {
    /// A GPU copies from and to this by itself. For other memory, the driver stages or waits.
    pinned: Option<Buffer>,
    used: usize,
    pageable: Vec<Vec<u8>>,
}

impl Mailbox {
    pub(crate) fn new(device: Device, bytes: u64) -> Result<Self> {
        let kind = device.pinned_buffer_type().filter(|_| bytes > 0);
        let memory = kind.map(|kind| kind.allocate(bytes as usize)).transpose()?;
        // Where the driver refuses, ggml logs that and gives ordinary memory.
        Ok(Self {
            pinned: memory.filter(|memory| Some(memory.buffer_type()) == kind),
            used: 0,
            pageable: Vec::new(),
        })
    }

    fn pinned(&mut self, bytes: usize) -> Option<*mut [u8]> {
        let memory = self.pinned.as_ref()?;
        let start = (self.used + bytes <= memory.size()).then(|| memory.address() + self.used)?;
        self.used += bytes.next_multiple_of(CACHE_LINE);
        Some(std::ptr::slice_from_raw_parts_mut(start as *mut u8, bytes))
    }

    pub(crate) fn pageable(&mut self, bytes: usize) -> *mut [u8] {
        self.pageable.push(vec![0; bytes]);
        self.pageable
            .last_mut()
            .expect("it was pushed")
            .as_mut_slice()
    }

    /// Pinned while there is room.
    pub(crate) fn take(&mut self, bytes: usize) -> *mut [u8] {
        self.pinned(bytes).unwrap_or_else(|| self.pageable(bytes))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0 && self.pageable.is_empty()
    }

    /// Call once every copy has ended.
    pub(crate) fn clear(&mut self) {
        self.used = 0;
        self.pageable.clear();
    }
}
