//! The metadata and tensors that the engine expects of each family.

use berth_store::gguf::{Metadata, TensorShape, TensorType, Value};

use crate::weights::Fill;
use crate::{Family, Spec, tokenizer};

const NORM: Fill = Fill::Around {
    centre: 1.0,
    spread: 0.1,
};
const BIAS: Fill = Fill::Around {
    centre: 0.0,
    spread: 0.1,
};
const SCALE: Fill = Fill::Around {
    centre: 1.0,
    spread: 0.25,
};

fn ffn(spec: &Spec, layer: u32) -> u32 {
    spec.ffn_by_layer
        .get(layer as usize)
        .copied()
        .unwrap_or(spec.ffn)
}

pub fn metadata(spec: &Spec) -> Metadata {
    let unequal = !spec.ffn_by_layer.is_empty();
    assert!(
        !unequal || spec.family == Family::Dense,
        "only dense layers may differ in width"
    );
    let architecture = match spec.family {
        Family::Dense if unequal => "deci",
        Family::Dense | Family::Moe | Family::Scaled => "llama",
        Family::Merged => "hy_v3",
        Family::Biased => "gpt-oss",
        Family::Encoder => "bert",
    };
    let mut metadata = tokenizer::metadata(spec);
    metadata.set("general.architecture", architecture);
    metadata.set("general.name", "generated");
    if spec.family == Family::Encoder {
        metadata.set("tokenizer.ggml.token_type_count", 2u32);
    }
    let mut set = |key: &str, value: Value| metadata.set(format!("{architecture}.{key}"), value);
    set("block_count", spec.layers.into());
    set("context_length", spec.context.into());
    set("embedding_length", spec.width.into());
    set("attention.head_count", spec.heads.into());
    set("attention.head_count_kv", spec.kv_heads.into());
    set("attention.key_length", spec.head_size.into());
    set("attention.value_length", spec.head_size.into());
    set("attention.layer_norm_rms_epsilon", 1e-5f32.into());
    let widths = || {
        (0..spec.layers)
            .map(|layer| ffn(spec, layer))
            .collect::<Vec<_>>()
            .into()
    };
    set(
        "feed_forward_length",
        if unequal { widths() } else { spec.ffn.into() },
    );
    if Family::WITH_EXPERTS.contains(&spec.family) {
        set("expert_count", spec.experts.into());
        set("expert_used_count", spec.experts_used.into());
        set("expert_feed_forward_length", spec.ffn.into());
    }
    match spec.family {
        Family::Merged => set("expert_weights_norm", true.into()),
        Family::Biased => set("attention.sliding_window", 128u32.into()),
        Family::Encoder => {
            set("attention.layer_norm_epsilon", 1e-5f32.into());
            set("attention.causal", false.into());
            // The mean of its tokens.
            set("pooling_type", 1u32.into());
        }
        _ => {}
    }
    metadata
}

pub fn tensors(spec: &Spec) -> Vec<(TensorShape, Fill)> {
    let mut list = List {
        spec,
        prefix: String::new(),
        tensors: Vec::new(),
    };
    let table = [spec.width, spec.vocabulary];
    list.add(
        "token_embd.weight",
        spec.weights,
        &table,
        Fill::Around {
            centre: 0.0,
            spread: 1.0,
        },
    );
    if spec.family == Family::Encoder {
        list.encoder();
        return list.tensors;
    }
    for layer in 0..spec.layers {
        list.prefix = format!("blk.{layer}.");
        list.attention();
        list.feed_forward(layer);
    }
    list.prefix.clear();
    list.floats("output_norm.weight", &[spec.width], NORM);
    list.add("output.weight", spec.weights, &table, Fill::Output);
    list.tensors
}

struct List<'a> {
    spec: &'a Spec,
    prefix: String,
    tensors: Vec<(TensorShape, Fill)>,
}

impl List<'_> {
    fn add(&mut self, name: &str, kind: TensorType, dims: &[u32], fill: Fill) {
        let name = format!("{}{name}", self.prefix);
        let dims = dims.iter().map(|&dim| dim.into()).collect();
        self.tensors.push((TensorShape { name, kind, dims }, fill));
    }

    fn floats(&mut self, name: &str, dims: &[u32], fill: Fill) {
        self.add(name, TensorType::F32, dims, fill);
    }

    /// `gain` is the size of its outputs for inputs of size one.
    fn matrix(&mut self, name: &str, kind: TensorType, dims: &[u32], gain: f32) {
        let spread = gain / (dims[0] as f32).sqrt();
        self.add(
            &format!("{name}.weight"),
            kind,
            dims,
            Fill::Around {
                centre: 0.0,
                spread,
            },
        );
        if self.spec.family == Family::Biased {
            self.floats(&format!("{name}.bias"), &dims[1..], BIAS);
        }
        if self.spec.family == Family::Scaled && name.ends_with("_exps") {
            self.floats(&format!("{name}.scale"), &[self.spec.experts], SCALE);
        }
    }

    /// Keeps what all layers add near the embedding's size, so that deep layers still tell
    /// tokens apart and route them differently.
    fn residual_gain(&self) -> f32 {
        1.0 / (self.spec.layers as f32).sqrt()
    }

    fn encoder(&mut self) {
        let Spec {
            width,
            ffn,
            weights,
            ..
        } = *self.spec;
        let norm = |list: &mut Self, name: &str| {
            list.floats(&format!("{name}.weight"), &[width], NORM);
            list.floats(&format!("{name}.bias"), &[width], BIAS);
        };
        self.floats("position_embd.weight", &[width, self.spec.context], BIAS);
        norm(self, "token_embd_norm");
        for layer in 0..self.spec.layers {
            self.prefix = format!("blk.{layer}.");
            let kv = self.spec.kv_heads * self.spec.head_size;
            for (name, dims) in [
                ("attn_q", [width, width]),
                ("attn_k", [width, kv]),
                ("attn_v", [width, kv]),
                ("attn_output", [width, width]),
                ("ffn_up", [width, ffn]),
                ("ffn_down", [ffn, width]),
            ] {
                self.matrix(name, weights, &dims, 1.0);
            }
            norm(self, "attn_output_norm");
            norm(self, "layer_output_norm");
        }
    }

    fn attention(&mut self) {
        let Spec {
            width,
            heads,
            kv_heads,
            head_size,
            weights,
            family,
            ..
        } = *self.spec;
        self.floats("attn_norm.weight", &[width], NORM);
        for (name, heads) in [
            ("attn_q", heads),
            ("attn_k", kv_heads),
            ("attn_v", kv_heads),
        ] {
            self.matrix(name, weights, &[width, heads * head_size], 1.0);
        }
        self.matrix(
            "attn_output",
            weights,
            &[heads * head_size, width],
            self.residual_gain(),
        );
        match family {
            Family::Merged => {
                self.floats("attn_q_norm.weight", &[head_size], NORM);
                self.floats("attn_k_norm.weight", &[head_size], NORM);
            }
            Family::Biased => self.floats("attn_sinks.weight", &[heads], BIAS),
            _ => {}
        }
    }

    fn feed_forward(&mut self, layer: u32) {
        let spec = self.spec;
        let Spec {
            width,
            experts,
            weights,
            family,
            ..
        } = *spec;
        let ffn = ffn(spec, layer);
        let own_down = spec
            .down_weights
            .iter()
            .find(|(at, _)| *at == layer)
            .map(|&(_, kind)| kind);
        let norm = if family == Family::Biased {
            "post_attention_norm.weight"
        } else {
            "ffn_norm.weight"
        };
        self.floats(norm, &[width], NORM);
        if family == Family::Dense {
            return self.dense("", ffn, own_down.unwrap_or(weights));
        }

        self.floats(
            "ffn_gate_inp.weight",
            &[width, experts],
            Fill::Router { skew: spec.skew },
        );
        if family == Family::Biased {
            self.floats("ffn_gate_inp.bias", &[experts], BIAS);
        }
        let kind = spec.expert_weights.unwrap_or(weights);
        if family == Family::Merged {
            self.dense("_shexp", ffn, weights);
            self.matrix("ffn_gate_up_exps", kind, &[width, 2 * ffn, experts], 1.0);
        } else {
            self.matrix("ffn_gate_exps", kind, &[width, ffn, experts], 1.0);
            self.matrix("ffn_up_exps", kind, &[width, ffn, experts], 1.0);
        }
        self.matrix(
            "ffn_down_exps",
            own_down.unwrap_or(kind),
            &[ffn, width, experts],
            self.residual_gain(),
        );
    }

    fn dense(&mut self, suffix: &str, ffn: u32, down: TensorType) {
        let Spec { width, weights, .. } = *self.spec;
        self.matrix(&format!("ffn_gate{suffix}"), weights, &[width, ffn], 1.0);
        self.matrix(&format!("ffn_up{suffix}"), weights, &[width, ffn], 1.0);
        self.matrix(
            &format!("ffn_down{suffix}"),
            down,
            &[ffn, width],
            self.residual_gain(),
        );
    }
}
