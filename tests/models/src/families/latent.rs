//! Families with latent attention, whose cache has one row for all heads' keys and values.

use super::{CONVOLUTION, DECAYS};
use crate::Spec;
use crate::layout::{Gate, Layout, around, keys};

const GROUPS: u32 = 4;

/// The width of the latent row, and of the rotated part that follows it.
fn sizes(spec: &Spec) -> (u32, u32) {
    (2 * spec.head_size, spec.head_size / 2)
}

fn with_latent_attention<'s>(spec: &'s Spec, architecture: &'static str) -> Layout<'s> {
    let (mut layout, (rank, rotated)) = (Layout::new(spec, architecture), sizes(spec));
    keys!(layout, {
        "attention.head_count_kv": 1u32,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": spec.head_size + rotated,
        "attention.value_length_mla": spec.head_size,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": rank,
        "rope.dimension_count": rotated,
    });
    layout
}

fn yarn(layout: &mut Layout) {
    keys!(layout, {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4f32,
        "rope.scaling.original_context_length": layout.spec.context / 4,
        "rope.scaling.yarn_log_multiplier": 0.1f32,
    });
}

fn attention(layout: &mut Layout) {
    let spec = layout.spec;
    let (heads, head, (rank, rotated)) = (spec.heads, spec.head_size, sizes(spec));
    layout.matrix("attn_q_a", &[spec.width, rank]);
    layout.norm("attn_q_a_norm", rank);
    layout.matrix("attn_q_b", &[rank, heads * (head + rotated)]);
    layout.matrix("attn_kv_a_mqa", &[spec.width, rank + rotated]);
    layout.norm("attn_kv_a_norm", rank);
    // It is stored transposed, so its gain would grow with the rank.
    let gain = (head as f32 / rank as f32).sqrt();
    layout.typed_matrix("attn_k_b", spec.weights, &[head, rank, heads], gain);
    layout.matrix("attn_v_b", &[rank, head, heads]);
    layout.closing_matrix("attn_output", heads * head);
}

pub fn deepseek2(spec: &Spec) -> Layout<'_> {
    let mut layout = with_latent_attention(spec, "deepseek2");
    yarn(&mut layout);
    layout.set("leading_dense_block_count", 1u32);
    // A group is judged by its best two, and a token's experts come from half of the groups.
    let group = spec.experts / GROUPS;
    if group >= 2 && group * GROUPS == spec.experts && spec.experts_used <= spec.experts / 2 {
        layout.set("expert_group_count", GROUPS);
        layout.set("expert_group_used_count", GROUPS / 2);
    }
    layout.decoder(|layout, layer| {
        layout.norms(&["attn_norm", "ffn_norm"]);
        attention(layout);
        if layer == 0 {
            return layout.dense_ffn(spec.ffn);
        }
        layout.sigmoid_router();
        layout.experts(Gate::Apart);
        layout.shared_expert(Gate::Apart);
    })
}

pub fn mistral4(spec: &Spec) -> Layout<'_> {
    let mut layout = with_latent_attention(spec, "mistral4");
    yarn(&mut layout);
    keys!(layout, {
        "leading_dense_block_count": 0u32,
        "attention.temperature_scale": 0.1f32,
        "attention.temperature_length": spec.context / 32,
        "expert_weights_norm": true,
    });
    layout.decoder(|layout, _| {
        layout.norms(&["attn_norm", "ffn_norm"]);
        attention(layout);
        layout.router();
        layout.experts(Gate::Merged);
        layout.shared_expert(Gate::Apart);
    })
}

/// Kimi's delta attention, which has as many heads as the model's other attention.
fn delta_attention(layout: &mut Layout) {
    let Spec { width, heads, .. } = *layout.spec;
    let head = layout.spec.recurrence.head_size;
    let inner = heads * head;
    for part in ["q", "k", "v"] {
        layout.matrix(&format!("attn_{part}"), &[width, inner]);
        layout.float_matrix(&format!("ssm_conv1d_{part}"), &[CONVOLUTION, 1, inner]);
    }
    layout.matrix("ssm_f_a", &[width, head]);
    layout.matrix("ssm_f_b", &[head, inner]);
    layout.matrix("ssm_beta", &[width, heads]);
    layout.matrix("ssm_g", &[width, inner]);
    layout.floats("ssm_a", &[heads], DECAYS);
    layout.bias("ssm_dt", &[inner]);
    layout.norm("ssm_norm", head);
    layout.closing_matrix("attn_output", inner);
}

pub fn kimi_k3(spec: &Spec) -> Layout<'_> {
    let mut layout = with_latent_attention(spec, "kimi-k3");
    let (width, latent) = (spec.width, spec.width / 2);
    // A layer without KV heads is recurrent.
    let kv_heads = layout.repeated(&[0u32, 0, 0, 1]);
    keys!(layout, {
        "attention.head_count_kv": kv_heads.clone(),
        "ssm.conv_kernel": CONVOLUTION,
        "kda.head_dim": spec.recurrence.head_size,
        "expert_latent_length": latent,
        "attn_res.block_size": 2u32,
        // Low enough to bend values of size one.
        "activation.situ_beta": 1.5f32,
        "activation.situ_linear_beta": 2f32,
    });
    // The residual is an average of the embedding and of blocks of layers. Were the embedding
    // outvoted, or outweighed by normed outputs, each layer would magnify rounding.
    let (score, small_norm) = (around(0.0, 0.25 / (width as f32).sqrt()), around(0.5, 0.05));
    layout.floats("output_res_score.weight", &[width], score);
    layout.decoder(|layout, layer| {
        layout.norms(&["attn_norm", "ffn_norm"]);
        layout.floats("attn_res_score.weight", &[width], score);
        layout.floats("ffn_res_score.weight", &[width], score);
        if kv_heads[layer as usize] == 0 {
            delta_attention(layout);
        } else {
            attention(layout);
            layout.matrix("attn_gate", &[width, spec.heads * spec.head_size]);
        }
        layout.sigmoid_router();
        layout.matrix("ffn_routed_down", &[width, latent]);
        layout.experts_of_width(Gate::Apart, latent);
        layout.floats("ffn_routed_norm.weight", &[latent], small_norm);
        layout.closing_matrix("ffn_routed_up", latent);
        layout.shared_expert(Gate::Apart);
    })
}
