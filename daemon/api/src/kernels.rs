use serde::{Deserialize, Serialize};

/// Weights on the host that run on the same kernels, for the same reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelUse {
    pub part: WeightKind,
    pub layers: Vec<u32>,
    /// The output's matrix is among them.
    pub output: bool,
    /// The types of their matrices, such as `Q4_K`.
    pub types: Vec<String>,
    /// The instruction set of berth's kernels, such as `AVX2`. `None` on ggml's.
    pub instructions: Option<String>,
    /// Why ggml's kernels run them. `None` on berth's.
    pub fallback: Option<Fallback>,
    /// With [`Fallback::Type`], those of `types` that berth has no kernel for.
    pub uncovered: Vec<String>,
    /// Given where berth has no kernel.
    pub repack: Option<Repack>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WeightKind {
    Dense,
    Experts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fallback {
    /// `kernels = "ggml"`.
    Setting,
    /// A local GPU takes these products over in a long prompt, but only from ggml's CPU back end.
    Gpu,
    /// berth has no kernels for this processor.
    Processor,
    /// berth has no kernel for a type.
    Type,
}

/// Whether ggml copies matrices into a layout that it reads faster, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Repack {
    Yes,
    /// ggml has no other layout for them on this processor.
    NoLayout,
    /// A cache, a cold device or a stream needs these experts in the file's layout.
    Shared,
    /// The host's budget does not hold all of its weights.
    NoRoom,
}
