use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::KernelUse;

/// Where a model's bytes go, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub context: u32,
    /// The most tokens of a prompt that are computed at once.
    #[serde(default)]
    pub batch: u32,
    /// The reasons, as sentences.
    pub notes: Vec<String>,
    /// The devices that the model uses.
    pub devices: Vec<Place>,
    pub host: Place,
    /// The most host memory that the model will lock. Other models may leave it less.
    #[serde(default)]
    pub pin: u64,
    /// Whose kernels run the weights on the host.
    #[serde(default)]
    pub kernels: Vec<KernelUse>,
}

/// One device's, or the host's, part of a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub name: String,
    pub budget: u64,
    /// The layers whose dense part runs here.
    pub layers: Vec<u32>,
    /// The output, which follows the last layer, runs here.
    #[serde(default)]
    pub output: bool,
    /// The layers whose experts lie here whole.
    pub expert_layers: Vec<u32>,
    /// Weights other than routed experts.
    pub weights: u64,
    /// KV cache and recurrent state.
    pub state: u64,
    pub compute: u64,
    pub hot: u64,
    pub cold: u64,
    /// The sum of the five sizes above.
    pub total: u64,
    /// Read from disk as needed, outside `total`. Only the host has any.
    #[serde(default)]
    pub mapped: u64,
    /// The part of `total` that ggml has copied into another layout. Only the host has any.
    #[serde(default)]
    pub repacked: u64,
}

impl Place {
    /// What `total` has to be.
    pub fn sum(&self) -> u64 {
        self.weights + self.state + self.compute + self.hot + self.cold
    }
}

/// A size as people read it, such as `25.1 GiB`.
pub fn size_text(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// Ascending layer numbers as people read them, such as `0-3, 7`.
pub fn ranges_text(layers: &[u32]) -> String {
    let ranges: Vec<String> = layers
        .chunk_by(|before, after| before + 1 == *after)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    ranges.join(", ")
}
