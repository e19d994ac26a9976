//! Which rows of which safetensors tensor make each GGUF tensor.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::config::{Config, Granite};
use super::document::CONFIG;
use super::error::{Result, refuse};
use super::values::Precision;
use crate::gguf::TensorShape;

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";

/// One tensor of the GGUF file.
pub struct Conversion<'a> {
    pub shape: TensorShape,
    pub from: Precision,
    pub to: Precision,
    source: &'a [u8],
    order: RowOrder,
}

/// Where each row comes from. In a vector, each value counts as a row.
#[derive(Clone, Copy)]
enum RowOrder {
    Same,
    /// transformers rotates row N of a head with row N of its second half, and the engine rotates
    /// neighbours. Holds the size of a head.
    Rotary(usize),
    /// Each expert has its gate's rows and then its up's, and this takes one of the two.
    Half {
        rows: usize,
        which: usize,
    },
}

impl Conversion<'_> {
    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let (values, count) = match self.shape.dims[..] {
            [count] => (1, count),
            ref dims => (dims[0], dims[1..].iter().product()),
        };
        let bytes = (values * self.from.kind().block_bytes()) as usize;
        (0..count as usize).map(move |row| {
            let source = match self.order {
                RowOrder::Same => row,
                RowOrder::Rotary(head_size) => {
                    row - row % head_size + row % 2 * (head_size / 2) + row % head_size / 2
                }
                RowOrder::Half { rows, which } => (row / rows * 2 + which) * rows + row % rows,
            };
            &self.source[source * bytes..][..bytes]
        })
    }
}

/// Refuses a tensor that is missing, of another shape than the config says, or left over.
pub fn conversions<'a>(
    config: &Config,
    sources: BTreeMap<String, TensorView<'a>>,
    rope_factors: &'a [u8],
    precision: Option<Precision>,
) -> Result<Vec<Conversion<'a>>> {
    let mut mapping = Mapping {
        config,
        sources,
        precision,
        used: BTreeSet::new(),
        conversions: Vec::new(),
    };
    mapping.outside_layers()?;
    let count = config.head_size / 2;
    if let Ok(view) = TensorView::new(Dtype::F32, vec![count as usize], rope_factors) {
        mapping.sources.insert("rope_freqs".into(), view);
        mapping.add("rope_freqs", "rope_freqs.weight", &[count], RowOrder::Same)?;
    }
    for layer in 0..config.layers {
        mapping.layer(layer)?;
    }
    // Old checkpoints hold the rotary frequencies, which transformers works out anew.
    match mapping
        .sources
        .keys()
        .find(|name| !mapping.used.contains(*name) && !name.ends_with("rotary_emb.inv_freq"))
    {
        Some(name) => refuse(format!(
            "it has the tensor {name:?}, which the import does not support"
        )),
        None => Ok(mapping.conversions),
    }
}

struct Mapping<'a, 'c> {
    config: &'c Config,
    sources: BTreeMap<String, TensorView<'a>>,
    precision: Option<Precision>,
    used: BTreeSet<String>,
    conversions: Vec<Conversion<'a>>,
}

impl Mapping<'_, '_> {
    /// `shape` is the source's, with the length of a row last.
    fn add(&mut self, theirs: &str, ours: &str, shape: &[u32], order: RowOrder) -> Result<()> {
        let Some(view) = self.sources.get(theirs) else {
            return refuse(format!("it lacks the tensor {theirs}"));
        };
        let Some(from) = Precision::of(view.dtype()) else {
            return refuse(format!(
                "{theirs} is of type {:?}, and the import reads F32, F16 and BF16",
                view.dtype()
            ));
        };
        if !view
            .shape()
            .iter()
            .copied()
            .eq(shape.iter().map(|&dim| dim as usize))
        {
            return refuse(format!(
                "{theirs} has the shape {:?}, where {CONFIG} calls for {shape:?}",
                view.shape()
            ));
        }
        let mut dims: Vec<u64> = shape.iter().rev().map(|&dim| dim.into()).collect();
        if let RowOrder::Half { .. } = order {
            dims[1] /= 2;
        }
        // The engine needs vectors in F32, and a rounded router would choose other experts.
        let exact = dims.len() == 1 || ours.contains("ffn_gate_inp");
        let to = if exact {
            Precision::F32
        } else {
            self.precision.unwrap_or(from)
        };
        let shape = TensorShape {
            name: ours.to_owned(),
            kind: to.kind(),
            dims,
        };
        self.conversions.push(Conversion {
            shape,
            from,
            to,
            source: view.data(),
            order,
        });
        self.used.insert(theirs.to_owned());
        Ok(())
    }

    fn outside_layers(&mut self) -> Result<()> {
        let (width, same) = (self.config.width, RowOrder::Same);
        let table = [self.config.vocabulary, width];
        self.add(EMBEDDINGS, "token_embd.weight", &table, same)?;
        self.add("model.norm.weight", "output_norm.weight", &[width], same)?;
        if !self.config.tied {
            return self.add(OUTPUT, "output.weight", &table, same);
        }
        match self.sources.remove(OUTPUT) {
            Some(output) if output.data() != self.sources[EMBEDDINGS].data() => refuse(format!(
                "{CONFIG} has tie_word_embeddings = true, yet {OUTPUT} differs from the embeddings"
            )),
            _ => Ok(()),
        }
    }

    fn layer(&mut self, layer: u32) -> Result<()> {
        let config = self.config;
        let (width, ffn, head_size) = (config.width, config.ffn, config.head_size);
        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        let (same, rotary) = (RowOrder::Same, RowOrder::Rotary(head_size as usize));
        let mut add = |theirs: &str, ours: &str, shape: &[u32], order| {
            let has_bias = (config.attention_bias && theirs.starts_with("self_attn."))
                || (config.ffn_bias && theirs.starts_with("mlp."));
            let biases = has_bias.then_some(("bias", &shape[..1]));
            let mut tensors = [("weight", shape)].into_iter().chain(biases);
            tensors.try_for_each(|(suffix, shape)| {
                let theirs = format!("model.layers.{layer}.{theirs}.{suffix}");
                let ours = format!("blk.{layer}.{ours}.{suffix}");
                self.add(&theirs, &ours, shape, order)
            })
        };
        add("input_layernorm", "attn_norm", &[width], same)?;
        add("self_attn.q_proj", "attn_q", &[queries, width], rotary)?;
        add("self_attn.k_proj", "attn_k", &[keys, width], rotary)?;
        add("self_attn.v_proj", "attn_v", &[keys, width], same)?;
        add("self_attn.o_proj", "attn_output", &[width, queries], same)?;
        add("post_attention_layernorm", "ffn_norm", &[width], same)?;
        let Some(Granite { experts, .. }) = config.granite else {
            add("mlp.gate_proj", "ffn_gate", &[ffn, width], same)?;
            add("mlp.up_proj", "ffn_up", &[ffn, width], same)?;
            return add("mlp.down_proj", "ffn_down", &[width, ffn], same);
        };
        let [router, input, output] = ["router.layer", "input_linear", "output_linear"]
            .map(|name| format!("block_sparse_moe.{name}"));
        let rows = ffn as usize;
        let half = |which| RowOrder::Half { rows, which };
        add(&router, "ffn_gate_inp", &[experts, width], same)?;
        add(&input, "ffn_gate_exps", &[experts, 2 * ffn, width], half(0))?;
        add(&input, "ffn_up_exps", &[experts, 2 * ffn, width], half(1))?;
        add(&output, "ffn_down_exps", &[experts, width, ffn], same)
    }
}
