//! What a worker is told to do, and what it reports having used.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The smallest staging area: two upload chunks, one filling while the other is copied.
pub const MIN_STAGING: u64 = 2 << 20;
/// Staging past this makes uploads no faster.
pub const FULL_STAGING: u64 = 8 << 20;
/// The most scratch memory that a place gets. A step that needs more runs in rounds.
pub const MAX_SCRATCH: u64 = 64 << 20;
/// As many as the engine keeps copies of a batch's inputs.
pub const PIPELINED_BATCHES: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KvType {
    #[default]
    #[serde(rename = "f16")]
    F16,
    #[serde(rename = "q8_0")]
    Q8_0,
    #[serde(rename = "q4_0")]
    Q4_0,
}

/// The settings that decide the size of the state and of the compute buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContextShape {
    /// Tokens, shared by all requests.
    pub context: u32,
    pub parallel: u32,
    /// Those of running requests, and those that only keep a prefix.
    pub sequences: u32,
    pub kv: KvType,
    /// The most tokens that the engine computes at once.
    pub batch: u32,
    /// A step may hold several batches, which follow each other through the cards.
    pub pipelined: bool,
}

/// What a model keeps of the tokens that it has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryKind {
    /// Every key and value, so it can go back to any token.
    #[default]
    Attention,
    /// A recurrent state or a sliding window too, of which each sequence has its own. Without a
    /// window, that is 0.
    Overwritten { window: u32 },
    /// Nothing: it is an encoder. A step may hold the whole context, and each token has an output.
    WholeInputs,
}

impl ContextShape {
    /// The most tokens in one step.
    pub fn longest_step(self) -> u32 {
        match self.pipelined {
            true => (PIPELINED_BATCHES * self.batch).min(self.context),
            false => self.batch,
        }
    }

    /// The engine never makes the windows' cache larger than the context. One of that size has no room
    /// for a copy of each sequence's window, but mostly still holds the earlier tokens.
    pub fn takes_checkpoints(self, memory: MemoryKind) -> bool {
        let fits = |window| {
            u64::from(window) * u64::from(self.sequences) + u64::from(self.batch)
                <= self.context.into()
        };
        matches!(memory, MemoryKind::Overwritten { window } if fits(window))
    }

    /// The tokens of one step for whose outputs the engine keeps room.
    pub fn outputs(self, whole_inputs: bool) -> u64 {
        if whole_inputs {
            self.batch
        } else {
            self.sequences
        }
        .into()
    }
}

/// How a worker finds a device.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DeviceAddress {
    /// The engine's name for it, such as `CUDA0`. Such names follow the order of discovery, so
    /// the worker confirms the PCI address where the probe saw one.
    Local { name: String, pci: Option<String> },
    /// `host:port` of a lent device.
    Remote(String),
    /// No real device, so good only for a dry run.
    Dummy,
}

/// A plan as the engine takes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub shape: ContextShape,
    /// The first layers run on the host; the rest follow in the order of `devices`.
    pub host_layers: u32,
    /// In the order of the plan's devices.
    pub devices: Vec<DevicePlacement>,
    /// Bytes for the executor's activations on the host, counted in its `compute`: its own scratch
    /// memory, the rows that cross to a device, and the mailboxes.
    pub host_scratch: u64,
    /// Bytes for checkpoints on the host, counted in its `state`.
    pub checkpoints: u64,
    pub pin: PinDemand,
    /// The most bytes of experts that may be pinned, where a GPU takes of the same RAM.
    pub pinnable_experts: Option<u64>,
    /// `None` where every weight on the host stays in the file's layout.
    pub repacking: Option<Repacking>,
}

/// ggml repacks each matrix on the host that it can, except the executor's and those spared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repacking {
    /// Layers whose experts are plain engine tensors on the host.
    pub expert_layers: Vec<u32>,
    /// Dense matrices, by full name.
    pub spared: Vec<String>,
}

/// Routed experts of a layer that is in no `expert_layers` belong to the executor, which looks for
/// each in the hot caches, then on the cold devices, then on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicePlacement {
    pub name: String,
    pub address: DeviceAddress,
    /// How many layers run here. The output counts as one more, after the last.
    pub dense_layers: u32,
    /// Layers whose experts are plain engine tensors on this device.
    pub expert_layers: Vec<u32>,
    /// Tensors, by full name, that lie here although their layer runs elsewhere.
    pub tensors: Vec<String>,
    /// Bytes for the cache of single experts. The executor cuts them into slots.
    pub hot_cache: u64,
    /// Experts that stay here for good, as the executor's cold tier.
    pub cold: Vec<ExpertRun>,
    /// Bytes for the executor's activations, counted in the plan's `compute`. Every device with
    /// a cache, cold experts or a stream needs some; a step that needs more runs in rounds.
    pub scratch: u64,
    /// Bytes through which a prefill passes groups of experts, the host's and the device's own.
    /// They are counted in `compute`.
    pub stream: u64,
    /// Bytes of pinned host memory for the executor's copies while decoding.
    pub mailbox: u64,
}

impl Placement {
    /// The least that it needs.
    pub(crate) fn staging(&self) -> u64 {
        MIN_STAGING * u64::from(self.devices.iter().any(|it| it.hot_cache + it.stream > 0))
    }

    /// Whether the host's threads and a local GPU take turns in each layer.
    pub fn shares_layers_with_gpu(&self) -> bool {
        self.devices.iter().any(|device| device.mailbox > 0)
    }
}

impl DevicePlacement {
    /// Whether ggml's scheduler knows it. It does not know a device that serves only the executor.
    pub fn is_scheduled(&self) -> bool {
        self.dense_layers > 0 || !self.expert_layers.is_empty() || !self.tensors.is_empty()
    }

    /// Whether the executor gives it any experts.
    pub fn serves_executor(&self) -> bool {
        self.hot_cache + self.stream > 0 || !self.cold.is_empty()
    }

    /// Whether it takes over the host's dense products in a prefill, as a local GPU does. It takes
    /// them only from ggml's CPU back end, and only in the file's layout.
    pub fn takes_host_products(&self) -> bool {
        self.is_scheduled() && !matches!(self.address, DeviceAddress::Remote(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertRun {
    pub layer: u32,
    pub experts: Range<u32>,
}

/// What a model asks of the pin cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinDemand {
    /// The engine's own page-locked buffers and the smallest staging. With less it cannot load.
    pub min: u64,
    /// The engine's buffers, full staging and every expert on the host. More is of no use.
    pub max: u64,
}

/// Bytes as the engine and the executor count them, in a dry run or after loading.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// In the order of the placement's devices.
    pub devices: Vec<PlaceUsage>,
    pub host: PlaceUsage,
    /// What the engine and the mailboxes page-lock by themselves.
    pub pinned_buffers: u64,
    /// Each device that was given experts and lacks an operation of theirs, with that operation.
    pub refusals: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlaceUsage {
    /// The engine's tensors, those of a device's `expert_layers` and lazily read tables included,
    /// and never the executor's.
    pub weights: u64,
    pub state: u64,
    /// The engine's compute buffer, `scratch` and `stream`.
    pub compute: u64,
    pub hot_cache: u64,
    /// The executor's cold experts. For the host: all experts that no device holds.
    pub cold: u64,
}
