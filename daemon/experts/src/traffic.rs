//! Counts of what crosses between the host and the devices.

use std::ops::AddAssign;

/// For a layer's experts. The bytes leave out uploads of weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub subgraphs: u64,
    /// Times that the host waited for a device.
    pub waits: u64,
    pub bytes_to_host: u64,
    pub bytes_to_devices: u64,
    /// Experts that a prefill passed through a device.
    pub streamed: u64,
    /// Runs of nodes, such as a shared expert, that were queued before the host's share.
    pub overlapped: u64,
    /// The scratch memory that a token takes in one expert.
    pub scratch_per_use: u64,
}

impl AddAssign for Traffic {
    /// Adds what a device's queue counts.
    fn add_assign(&mut self, other: Self) {
        self.waits += other.waits;
        self.bytes_to_host += other.bytes_to_host;
        self.bytes_to_devices += other.bytes_to_devices;
        self.streamed += other.streamed;
    }
}
