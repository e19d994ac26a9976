//! The models that are measured, and their sizes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use berth_store::ModelFiles;
use berth_test_models::{Spec, TensorType};

use crate::Result;

pub const QWEN_LAYERS: u32 = 48;

/// Qwen3-30B-A3B's sizes. As in Q4_K_M, half of the down matrices are Q6_K.
pub fn qwen_shape(layers: u32) -> Spec {
    let finer = (0..layers).step_by(2);
    Spec {
        layers,
        width: 2048,
        heads: 32,
        kv_heads: 4,
        head_size: 128,
        ffn: 768,
        experts: 128,
        experts_used: 8,
        skew: 3.0,
        context: 40_960,
        vocabulary: 151_936,
        weights: TensorType::Q4_K,
        down_weights: finer.map(|layer| (layer, TensorType::Q6_K)).collect(),
        ..Spec::moe()
    }
}

pub struct Model {
    pub path: PathBuf,
    /// Its weights are random, and its tokenizer is that of the test models.
    pub generated: bool,
    pub bytes: u64,
    pub expert_bytes: u64,
    /// The weights that decoding one token reads.
    pub token_bytes: u64,
    pub layers: u64,
    pub vocabulary: u32,
    shards: Vec<PathBuf>,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let files = ModelFiles::open(path)?;
        let count = |key| files.metadata().of_architecture(key)?.as_u64();
        let input = (files.tensor("token_embd.weight")).ok_or("the model has no input table")?;
        // One row of it is read, unless it is the output's matrix too.
        let unread = files.tensor("output.weight").map_or(0, |_| input.bytes);
        let bytes_of = |part| {
            let tensors = files.tensors().iter();
            let named = tensors.filter(|tensor| tensor.name.contains(part));
            named.map(|tensor| tensor.bytes).sum::<u64>()
        };
        let expert_bytes = bytes_of("_exps.");
        let used_bytes = (expert_bytes * count("expert_used_count").unwrap_or(0))
            .checked_div(count("expert_count").unwrap_or(0));
        Ok(Self {
            path: std::path::absolute(files.path())?,
            generated: files.metadata().str("general.name") == Some("generated"),
            bytes: files.bytes(),
            expert_bytes,
            token_bytes: bytes_of("") - unread - expert_bytes + used_bytes.unwrap_or(0),
            layers: count("block_count").unwrap_or(0),
            vocabulary: input.dims[1] as u32,
            shards: files.shards().to_vec(),
        })
    }

    /// Writes the file unless an earlier run has.
    pub fn generate(spec: &Spec, folder: &Path) -> Result<Self> {
        let name = format!(
            "moe-{}-{}-wide-{}-layers-{}-of-{}.gguf",
            spec.weights, spec.width, spec.layers, spec.experts_used, spec.experts
        );
        let path = folder.join(name);
        if !path.exists() {
            eprintln!("Generating {}", path.display());
            fs::create_dir_all(folder)?;
            fs::rename(spec.write(path.with_extension("part")), &path)?;
        }
        Self::open(&path)
    }

    /// So that no server pays for pages that the one before it pushed out.
    pub fn read_into_page_cache(&self) -> Result<()> {
        for shard in &self.shards {
            let mut file = io::BufReader::with_capacity(1 << 20, File::open(shard)?);
            io::copy(&mut file, &mut io::sink())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_its_own_experts_and_not_the_input_table() {
        let folder = tempfile::tempdir().unwrap();
        let spec = Spec {
            layers: 1,
            weights: TensorType::F32,
            ..Spec::moe()
        };
        let model = Model::generate(&spec, folder.path()).unwrap();
        let (expert, attention) = (3 * 256 * 512, 256 * (256 + 128 + 128 + 256));
        let (router, norms, output) = (8 * 256, 3 * 256, 320 * 256);
        assert_eq!(model.expert_bytes, 4 * 8 * expert);
        assert_eq!(
            model.token_bytes,
            4 * (2 * expert + attention + router + norms + output)
        );
    }
}
