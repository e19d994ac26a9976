//! The models that are measured, and their sizes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use berth_store::ModelFiles;
use berth_test_models::{Shape, Spec};

use crate::Result;
use crate::server::PARALLEL;

const CONTEXT: usize = 4096;

#[derive(Clone)]
pub struct Model {
    pub path: PathBuf,
    /// What a server is given for all of its parallel requests together, in tokens.
    pub context: usize,
    /// Its weights are random, and its tokenizer is that of the test models.
    pub generated: bool,
    pub bytes: u64,
    pub expert_bytes: u64,
    /// The weights that decoding one token reads.
    pub token_bytes: u64,
    pub layers: u64,
    /// In each layer.
    pub experts: u64,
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
            context: CONTEXT,
            generated: files.metadata().str("general.name") == Some("generated"),
            bytes: files.bytes(),
            expert_bytes,
            token_bytes: bytes_of("") - unread - expert_bytes + used_bytes.unwrap_or(0),
            layers: count("block_count").unwrap_or(0),
            experts: count("expert_count").unwrap_or(0),
            vocabulary: input.dims[1] as u32,
            shards: files.shards().to_vec(),
        })
    }

    /// A sparse file, whose weights are all zero.
    pub fn hollow(shape: &Shape, folder: &Path) -> Result<Self> {
        let path = folder.join("hollow.gguf");
        shape.write(&path);
        Ok(Self {
            generated: true,
            ..Self::open(&path)?
        })
    }

    /// Writes the file unless an earlier run has.
    pub fn generate(spec: &Spec, folder: &Path) -> Result<Self> {
        let experts = spec.expert_weights.map(|mix| format!("-with-{mix}"));
        let name = format!(
            "{:?}-{}{}-{}-wide-{}-layers-{}-of-{}.gguf",
            spec.family,
            spec.weights,
            experts.unwrap_or_default(),
            spec.width,
            spec.layers,
            spec.experts_used,
            spec.experts
        );
        let path = folder.join(name.replace('/', "-").to_lowercase());
        if !path.exists() {
            eprintln!("Generating {}", path.display());
            fs::create_dir_all(folder)?;
            fs::rename(spec.write(path.with_extension("part")), &path)?;
        }
        Self::open(&path)
    }

    /// With room for a conversation of this many tokens. Unless its cache is unified, the peer
    /// gives each parallel request an equal share of the context.
    pub fn with_room_for(&self, tokens: usize) -> Self {
        Self {
            context: self
                .context
                .max(PARALLEL * (tokens + 1).next_multiple_of(256)),
            ..self.clone()
        }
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
    use berth_test_models::TensorType;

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
