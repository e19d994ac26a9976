//! What the operator asks for: where a model may lie, and how much it should remember.

use serde::{Deserialize, Serialize};

use crate::{ContextShape, KvType, MemoryKind};

/// The batch, unless the planner or the config chooses another.
pub const BATCH: u32 = 512;

/// A survey measures this batch too, and others are read off the line through the two.
pub const LARGE_BATCH: u32 = 2048;

/// The engine rounds a context up to a multiple of this.
pub const CONTEXT_MULTIPLE: u32 = 256;

/// Sequences beyond `parallel`, for cached conversations. Each costs only a row of logits, unless it
/// has a state of its own.
const SPARE_SEQUENCES: u32 = 28;
const SPARE_STATES: u32 = 2;
/// The engine's limit.
const MOST_SEQUENCES: u32 = 256;

/// The range of contexts that a model gets without asking, unless it was trained on less.
pub const LEAST_DEFAULT_CONTEXT: u32 = 16384;
const MOST_DEFAULT_CONTEXT: u32 = 65536;

/// The keys of a policy that decide placement. The default is the automatic policy.
///
/// A pool that is `None` is berth's choice, and an empty one has no device.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// May end in [`crate::HOST`].
    pub dense: Option<Vec<String>>,
    pub hot: Option<Vec<String>>,
    /// May end in [`crate::HOST`], which is the last resort either way.
    pub cold: Option<Vec<String>>,
    pub dense_strategy: Strategy,
    pub hot_strategy: Strategy,
    /// The most bytes of experts in the whole hot pool.
    pub hot_budget: Option<u64>,
    /// A device with less memory is passed over for cold experts.
    pub cold_min_memory: u64,
    /// The most that one model takes of the pin cap. It limits the plan's `pin`, and not the
    /// placement's demand.
    pub pin: Option<u64>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            dense: None,
            hot: None,
            cold: None,
            dense_strategy: Strategy::Balanced,
            hot_strategy: Strategy::Balanced,
            hot_budget: None,
            cold_min_memory: 25 << 30,
            pin: None,
        }
    }
}

impl Policy {
    /// Every device that a pool names, possibly more than once. The host is no device.
    pub fn named_devices(&self) -> impl Iterator<Item = &str> {
        [&self.dense, &self.hot, &self.cold]
            .into_iter()
            .flatten()
            .flatten()
            .map(String::as_str)
            .filter(|name| *name != crate::HOST)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// Keeps the fullest device's share of its budget as low as can be.
    #[default]
    Balanced,
    /// Each device in turn.
    Fill,
}

/// A model's own settings, as far as they change its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContextSettings {
    pub context: ContextLength,
    pub parallel: u32,
    pub kv: KvType,
    /// `None` is the planner's choice.
    pub batch: Option<u32>,
    /// With `false`, the host's weights are copied into memory, so they all have to fit there.
    pub mmap: bool,
}

impl Default for ContextSettings {
    fn default() -> Self {
        Self {
            context: ContextLength::Default,
            parallel: 4,
            kv: KvType::F16,
            batch: None,
            mmap: true,
        }
    }
}

impl ContextSettings {
    /// These settings with the context and the batch settled.
    pub fn shape(&self, context: u32, batch: u32, memory: MemoryKind) -> ContextShape {
        let (batch, spare) = match memory {
            MemoryKind::WholeInputs => (context, 0),
            MemoryKind::Attention => (batch.min(context), SPARE_SEQUENCES),
            MemoryKind::Overwritten { .. } => (batch.min(context), SPARE_STATES),
        };
        ContextShape {
            context,
            parallel: self.parallel,
            sequences: (self.parallel + spare)
                .min(batch.min(MOST_SEQUENCES))
                .max(self.parallel),
            kv: self.kv,
            batch,
            pipelined: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ContextLength {
    /// The largest that costs little.
    #[default]
    Default,
    Tokens(u32),
    /// The largest that fits, at most the model's own.
    Max,
}

impl ContextLength {
    /// The longest that it may be, for a model that was trained on `trained` tokens.
    pub fn most(self, trained: u32, memory: MemoryKind) -> u32 {
        match self {
            // An encoder's compute buffer grows with its context.
            Self::Default if memory == MemoryKind::WholeInputs => {
                trained.min(LEAST_DEFAULT_CONTEXT)
            }
            Self::Default => trained.min(MOST_DEFAULT_CONTEXT),
            Self::Tokens(tokens) => tokens,
            Self::Max => trained,
        }
    }
}
