//! What to generate, and writing it out.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use berth_store::gguf::{
    SPLIT_COUNT, SPLIT_INDEX, SPLIT_TENSORS, TensorType, Value, Writer, shard_suffix,
};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::{Family, Mix, Shape, families, tokenizer, weights};

/// The sizes of a hybrid's recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrence {
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_size: u32,
}

/// Equal specs give equal bytes. The model never chooses a control token greedily, so an answer
/// runs to its limit.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub family: Family,
    pub seed: u64,
    pub layers: u32,
    pub width: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub recurrence: Recurrence,
    /// The width of a layer's FFN, or of one expert.
    pub ffn: u32,
    /// Replaces `ffn` in the first layers of a dense model.
    pub ffn_by_layer: Vec<u32>,
    pub experts: u32,
    pub experts_used: u32,
    /// Makes some experts more popular, in another order in each layer. At 0 all are alike; at 3,
    /// with 8 of 128 used, a quarter of them get about 80% of the uses.
    pub skew: f32,
    pub context: u32,
    pub vocabulary: u32,
    pub chat_template: Option<String>,
    /// Added to the header, or put in the place of the usual ones.
    pub keys: Vec<(&'static str, Value)>,
    /// Of every matrix but the routers: one of [`crate::WEIGHT_TYPES`]. Here and below, a matrix
    /// whose rows are not whole blocks gets the type that the engine's quantiser would give it.
    pub weights: TensorType,
    /// Replaces `weights` for routed experts.
    pub expert_weights: Option<Mix>,
    /// Layers whose down matrix or down experts have a type of their own.
    pub down_weights: Vec<(u32, TensorType)>,
    pub shards: u16,
    /// Leaves the first of several shards with metadata alone, as some publishers do.
    pub bare_first_shard: bool,
}

impl Spec {
    /// About 2 MiB, or 14 MiB with experts. The sizes suit every weight type.
    pub fn new(family: Family) -> Self {
        Self {
            family,
            seed: 0,
            layers: 4,
            width: 256,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            recurrence: Recurrence {
                key_heads: 2,
                value_heads: 4,
                head_size: 64,
            },
            ffn: 512,
            ffn_by_layer: Vec::new(),
            experts: 8,
            experts_used: if family == Family::Llama4Top1 { 1 } else { 2 },
            skew: 0.0,
            context: 2048,
            vocabulary: 320,
            chat_template: Some(tokenizer::TEMPLATE.to_owned()),
            keys: Vec::new(),
            weights: TensorType::Q8_0,
            expert_weights: None,
            down_weights: Vec::new(),
            shards: 1,
            bare_first_shard: false,
        }
    }

    pub fn dense() -> Self {
        Self::new(Family::Dense)
    }

    pub fn moe() -> Self {
        Self::new(Family::Moe)
    }

    /// Small enough for a software GPU, and unquantised, so that devices differ only by rounding.
    pub fn smallest(family: Family) -> Self {
        Self {
            layers: 2,
            width: 64,
            head_size: 16,
            ffn: 64,
            experts: 16,
            experts_used: 4,
            skew: 1.0,
            weights: TensorType::F32,
            ..Self::new(family)
        }
    }

    /// About 5 MiB, for tests that run every family.
    pub fn small(family: Family) -> Self {
        let usual = Self::new(family);
        Self {
            ffn: 128,
            experts_used: if usual.experts_used > 1 { 3 } else { 1 },
            ..usual
        }
    }

    /// With only as many experts as a token uses, for comparing ways of rounding: a router would
    /// turn a rounding error into another choice.
    pub fn without_choice(self) -> Self {
        Self {
            experts: self.experts_used,
            ..self
        }
    }

    /// A dense model with a layer for each FFN width.
    pub fn unequal(ffn_by_layer: &[u32]) -> Self {
        Self {
            layers: ffn_by_layer.len() as u32,
            ffn_by_layer: ffn_by_layer.to_vec(),
            ..Self::dense()
        }
    }

    /// The header that the file would have.
    pub fn shape(&self) -> Shape {
        let (metadata, tensors) = families::layout(self).finish();
        let tensors = tensors.into_iter().map(|(shape, _)| shape).collect();
        Shape { metadata, tensors }
    }

    /// Returns the first shard: `path` itself, or for `m.gguf` in three, `m-00001-of-00003.gguf`.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match self.write_shards(path) {
            Ok(()) => self.shard_path(path, 0),
            Err(error) => panic!("cannot generate {}: {error}", path.display()),
        }
    }

    fn shard_path(&self, path: &Path, index: u16) -> PathBuf {
        if self.shards == 1 {
            return path.to_owned();
        }
        let mut name = path.with_extension("").into_os_string();
        name.push(shard_suffix(index.into(), self.shards.into()));
        name.into()
    }

    fn write_shards(&self, path: &Path) -> io::Result<()> {
        let (mut keys, tensors) = families::layout(self).finish();
        for (key, value) in &self.keys {
            keys.set(*key, value.clone());
        }
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let bare = usize::from(self.bare_first_shard);
        let cut = |index: usize| {
            tensors.len() * index.saturating_sub(bare) / (usize::from(self.shards) - bare)
        };
        for index in 0..self.shards {
            // Only the first shard has the model's keys.
            let mut metadata = std::mem::take(&mut keys);
            if self.shards > 1 {
                metadata.set(SPLIT_INDEX, index);
                metadata.set(SPLIT_COUNT, self.shards);
                metadata.set(SPLIT_TENSORS, tensors.len() as i32);
            }
            let share = &tensors[cut(index.into())..cut(usize::from(index) + 1)];
            let shapes: Vec<_> = share.iter().map(|(shape, _)| shape.clone()).collect();
            let file = BufWriter::new(File::create(self.shard_path(path, index))?);
            let mut writer = Writer::new(file, &metadata, &shapes)?;
            for (shape, fill) in share {
                weights::write(shape, *fill, &mut rng, &mut writer)?;
            }
            writer.finish()?;
        }
        Ok(())
    }
}
