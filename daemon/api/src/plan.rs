use serde::{Deserialize, Serialize};

/// Where a model's bytes go, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub context: u32,
    /// The reasons, as sentences.
    pub notes: Vec<String>,
    /// The devices that the model uses.
    pub devices: Vec<Place>,
    pub host: Place,
}

/// One device's, or the host's, part of a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub name: String,
    pub budget: u64,
    /// The layers whose dense part runs here.
    pub layers: Vec<u32>,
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
}
