//! An encoder.

use crate::Spec;
use crate::layout::{BIAS, Layout, keys};

const MEAN_POOLING: u32 = 1;

pub fn bert(spec: &Spec) -> Layout<'_> {
    let Spec { width, ffn, .. } = *spec;
    let mut layout = Layout::new(spec, "bert");
    layout.metadata.set("tokenizer.ggml.token_type_count", 2u32);
    keys!(layout, {
        "attention.layer_norm_epsilon": 1e-5f32,
        "attention.causal": false,
        "pooling_type": MEAN_POOLING,
    });
    let norm = |layout: &mut Layout, name| {
        layout.norm(name, width);
        layout.bias(name, &[width]);
    };
    layout.input_table(1.0);
    layout.floats("position_embd.weight", &[width, spec.context], BIAS);
    norm(&mut layout, "token_embd_norm");
    layout.layers(|layout, _| {
        let kv = spec.kv_heads * spec.head_size;
        for (name, dims) in [
            ("attn_q", [width, width]),
            ("attn_k", [width, kv]),
            ("attn_v", [width, kv]),
            ("attn_output", [width, width]),
            ("ffn_up", [width, ffn]),
            ("ffn_down", [ffn, width]),
        ] {
            layout.matrix(name, &dims);
        }
        norm(layout, "attn_output_norm");
        norm(layout, "layer_output_norm");
    });
    layout
}
