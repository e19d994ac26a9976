use serde::{Deserialize, Serialize};

/// One model's page-locked host memory, by purpose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedBy {
    /// Experts on the host.
    pub weights: u64,
    /// Buffers that uploads pass through.
    pub staging: u64,
    /// Buffers that a GPU back end locks by itself.
    pub engine: u64,
}

impl PinnedBy {
    pub fn total(&self) -> u64 {
        self.weights + self.staging + self.engine
    }
}
