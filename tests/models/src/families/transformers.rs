//! Families in which each layer is ordinary attention and a feed-forward block.

use super::SLIDING_WINDOW;
use crate::Spec;
use crate::layout::{BIAS, Gate, Layout, keys};

/// Attention between the usual two norms.
fn normed_attention(layout: &mut Layout) {
    layout.norms(&["attn_norm"]);
    layout.attention();
    layout.norms(&["ffn_norm"]);
}

pub fn dense(spec: &Spec) -> Layout<'_> {
    let unequal = !spec.ffn_by_layer.is_empty();
    let mut layout = Layout::new(spec, if unequal { "deci" } else { "llama" });
    let mut widths = spec.ffn_by_layer.clone();
    widths.resize(spec.layers as usize, spec.ffn);
    if unequal {
        layout.set("feed_forward_length", widths.clone());
    }
    layout.decoder(|layout, layer| {
        normed_attention(layout);
        layout.dense_ffn(widths[layer as usize]);
    })
}

pub fn llama_moe(spec: &Spec, scaled: bool) -> Layout<'_> {
    let mut layout = Layout::new(spec, "llama");
    layout.scaled = scaled;
    layout.decoder(|layout, _| {
        normed_attention(layout);
        layout.router();
        layout.experts(Gate::Apart);
    })
}

pub fn hy_v3(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "hy_v3");
    layout.set("expert_weights_norm", true);
    layout.decoder(|layout, _| {
        layout.norms(&["attn_norm"]);
        layout.attention();
        layout.head_norms();
        layout.norms(&["ffn_norm"]);
        layout.router();
        layout.shared_expert(Gate::Apart);
        layout.experts(Gate::Merged);
    })
}

pub fn gpt_oss(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "gpt-oss");
    layout.biased = true;
    layout.set("attention.sliding_window", SLIDING_WINDOW);
    layout.decoder(|layout, _| {
        layout.norms(&["attn_norm"]);
        layout.attention();
        layout.floats("attn_sinks.weight", &[spec.heads], BIAS);
        layout.norms(&["post_attention_norm"]);
        layout.router();
        layout.experts(Gate::Apart);
    })
}

pub fn glm4moe(spec: &Spec) -> Layout<'_> {
    let block = |layout: &mut Layout, layer| {
        layout.norms(&["attn_norm", "post_attention_norm"]);
        layout.attention();
        layout.head_norms();
        layout.bias("attn_q", &[spec.heads * spec.head_size]);
        for name in ["attn_k", "attn_v"] {
            layout.bias(name, &[spec.kv_heads * spec.head_size]);
        }
        if layer == 0 {
            return layout.dense_ffn(spec.ffn);
        }
        layout.sigmoid_router();
        layout.experts(Gate::Apart);
        layout.shared_expert(Gate::Apart);
    };
    let mut layout = Layout::new(spec, "glm4moe").decoder(block);
    layout.draft_layer(|layout| block(layout, spec.layers));
    keys!(layout, {
        "leading_dense_block_count": 1u32,
        "rope.dimension_count": spec.head_size / 2,
    });
    layout
}

pub fn minimax_m2(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "minimax-m2");
    layout.set("rope.dimension_count", spec.head_size / 2);
    layout.decoder(|layout, _| {
        normed_attention(layout);
        layout.norm("attn_q_norm", spec.heads * spec.head_size);
        layout.norm("attn_k_norm", spec.kv_heads * spec.head_size);
        layout.sigmoid_router();
        layout.experts(Gate::Apart);
    })
}

/// One layer in `step` has experts.
pub fn llama4(spec: &Spec, step: u32) -> Layout<'_> {
    let mut layout = Layout::new(spec, "llama4");
    layout.set("interleave_moe_layer_step", step);
    layout.decoder(|layout, layer| {
        normed_attention(layout);
        if (layer + 1) % step != 0 {
            return layout.dense_ffn(spec.ffn);
        }
        layout.router();
        layout.experts(Gate::Apart);
        layout.shared_expert(Gate::Apart);
    })
}

pub fn step35(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "step35");
    // Far lower than the real model's, so that they cut into values of size one.
    let limits = layout.repeated(&[0.0f32, 0.5, 1.0, 0.75]);
    keys!(layout, {
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.sliding_window_pattern": layout.repeated(&[false, true, true, true]),
        "swiglu_clamp_exp": limits.clone(),
        "swiglu_clamp_shexp": limits,
    });
    layout.decoder(|layout, _| {
        normed_attention(layout);
        layout.head_norms();
        layout.matrix("attn_gate", &[spec.width, spec.heads]);
        layout.sigmoid_router();
        layout.experts(Gate::Apart);
        layout.shared_expert(Gate::Apart);
    })
}
