//! Which rows of which safetensors tensor make each GGUF tensor.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::config::Config;
use super::{CONFIG, Precision, Result, refuse};
use crate::gguf::TensorShape;

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";

/// One tensor of the GGUF file.
pub struct Piece<'a> {
    pub shape: TensorShape,
    pub from: Precision,
    pub to: Precision,
    source: &'a [u8],
    order: Order,
}

/// Where each row comes from. In a vector, each value counts as a row.
#[derive(Clone, Copy)]
enum Order {
    Same,
    /// transformers rotates row N of a head with row N of its second half, and the engine rotates
    /// neighbours.
    Rotary {
        head_size: usize,
    },
    /// Each expert has its gate's rows and then its up's, and this takes one of the two.
    Half {
        rows: usize,
        which: usize,
    },
}

impl Piece<'_> {
    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let (values, count) = match self.shape.dims[..] {
            [count] => (1, count),
            ref dims => (dims[0], dims[1..].iter().product()),
        };
        let bytes = (values * self.from.kind().block_bytes()) as usize;
        (0..count as usize).map(move |row| {
            let source = match self.order {
                Order::Same => row,
                Order::Rotary { head_size } => {
                    row - row % head_size + row % 2 * (head_size / 2) + row % head_size / 2
                }
                Order::Half { rows, which } => (row / rows * 2 + which) * rows + row % rows,
            };
            &self.source[source * bytes..][..bytes]
        })
    }
}

/// Refuses a tensor that is missing, of another shape than the config says, or left over.
pub fn pieces<'a>(
    config: &Config,
    sources: BTreeMap<String, TensorView<'a>>,
    rope_factors: &'a [u8],
    precision: Option<Precision>,
) -> Result<Vec<Piece<'a>>> {
    let mut list = List {
        config,
        sources,
        precision,
        used: BTreeSet::new(),
        pieces: Vec::new(),
    };
    list.ends()?;
    if let Ok(view) = TensorView::new(
        Dtype::F32,
        vec![config.head_size as usize / 2],
        rope_factors,
    ) {
        list.sources.insert("rope_freqs".into(), view);
        list.add(
            "rope_freqs",
            "rope_freqs.weight",
            &[config.head_size / 2],
            Order::Same,
        )?;
    }
    for layer in 0..config.layers {
        list.layer(layer)?;
    }
    // Old checkpoints hold the rotary frequencies, which transformers works out anew.
    match list
        .sources
        .keys()
        .find(|name| !list.used.contains(*name) && !name.ends_with("rotary_emb.inv_freq"))
    {
        Some(name) => refuse(format!(
            "it has the tensor {name:?}, which the import does not support"
        )),
        None => Ok(list.pieces),
    }
}

struct List<'a, 'c> {
    config: &'c Config,
    sources: BTreeMap<String, TensorView<'a>>,
    precision: Option<Precision>,
    used: BTreeSet<String>,
    pieces: Vec<Piece<'a>>,
}

impl List<'_, '_> {
    /// `shape` is the source's, with the length of a row last.
    fn add(&mut self, theirs: &str, ours: &str, shape: &[u32], order: Order) -> Result<()> {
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
        if let Order::Half { .. } = order {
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
        self.pieces.push(Piece {
            shape,
            from,
            to,
            source: view.data(),
            order,
        });
        self.used.insert(theirs.to_owned());
        Ok(())
    }

    fn ends(&mut self) -> Result<()> {
        let Config {
            vocabulary,
            width,
            tied,
            ..
        } = *self.config;
        self.add(
            EMBEDDINGS,
            "token_embd.weight",
            &[vocabulary, width],
            Order::Same,
        )?;
        self.add(
            "model.norm.weight",
            "output_norm.weight",
            &[width],
            Order::Same,
        )?;
        if !tied {
            return self.add(OUTPUT, "output.weight", &[vocabulary, width], Order::Same);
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
        let Config {
            width,
            ffn,
            head_size,
            attention_bias,
            ffn_bias,
            ..
        } = *config;
        let mut add = |theirs: &str, ours: &str, shape: &[u32], order, bias| {
            let (theirs, ours) = (
                format!("model.layers.{layer}.{theirs}"),
                format!("blk.{layer}.{ours}"),
            );
            self.add(
                &format!("{theirs}.weight"),
                &format!("{ours}.weight"),
                shape,
                order,
            )?;
            if bias {
                self.add(
                    &format!("{theirs}.bias"),
                    &format!("{ours}.bias"),
                    &shape[..1],
                    order,
                )
            } else {
                Ok(())
            }
        };
        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        let (same, rotary) = (
            Order::Same,
            Order::Rotary {
                head_size: head_size as usize,
            },
        );
        add("input_layernorm", "attn_norm", &[width], same, false)?;
        add(
            "self_attn.q_proj",
            "attn_q",
            &[queries, width],
            rotary,
            attention_bias,
        )?;
        add(
            "self_attn.k_proj",
            "attn_k",
            &[keys, width],
            rotary,
            attention_bias,
        )?;
        add(
            "self_attn.v_proj",
            "attn_v",
            &[keys, width],
            same,
            attention_bias,
        )?;
        add(
            "self_attn.o_proj",
            "attn_output",
            &[width, queries],
            same,
            attention_bias,
        )?;
        add(
            "post_attention_layernorm",
            "ffn_norm",
            &[width],
            same,
            false,
        )?;
        let Some(granite) = &config.granite else {
            add("mlp.gate_proj", "ffn_gate", &[ffn, width], same, ffn_bias)?;
            add("mlp.up_proj", "ffn_up", &[ffn, width], same, ffn_bias)?;
            return add("mlp.down_proj", "ffn_down", &[width, ffn], same, ffn_bias);
        };
        let experts = granite.experts;
        add(
            "block_sparse_moe.router.layer",
            "ffn_gate_inp",
            &[experts, width],
            same,
            false,
        )?;
        for (which, ours) in ["ffn_gate_exps", "ffn_up_exps"].into_iter().enumerate() {
            let half = Order::Half {
                rows: ffn as usize,
                which,
            };
            add(
                "block_sparse_moe.input_linear",
                ours,
                &[experts, 2 * ffn, width],
                half,
                false,
            )?;
        }
        add(
            "block_sparse_moe.output_linear",
            "ffn_down_exps",
            &[experts, width, ffn],
            same,
            false,
        )
    }
}
