//! What a model is made of, and how a worker runs it.

use std::path::{Path, PathBuf};

use berth_plan::ContextSettings;
use serde::{Deserialize, Serialize};

/// Every setting of a model that a child acts on, apart from its placement. A change to any field
/// takes a new survey and a new worker, as the supervisor compares the whole value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelSpec {
    pub parts: ModelParts,
    pub settings: ContextSettings,
    pub kernels: HostKernels,
    /// `None`: one for each core.
    pub threads: Option<u32>,
}

/// The GGUF files that one worker loads together. Each is named by any of its shards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelParts {
    pub main: PathBuf,
}

impl ModelParts {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let Self { main } = self;
        [main.as_path()].into_iter()
    }
}

/// Whose kernels multiply by the weights that lie on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostKernels {
    /// berth's, for the types that they cover.
    #[default]
    Berth,
    /// ggml's, which give the plain engine's logits bit for bit.
    Ggml,
}
