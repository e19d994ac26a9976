//! DeepSeek V4: hyper-connections, and a sliding window beside compressed older tokens.

use berth_store::gguf::TensorType;

use super::SLIDING_WINDOW;
use crate::Spec;
use crate::layout::{BIAS, Gate, Layout, SQRT_SOFTPLUS, around, keys};
use crate::weights::Fill;

/// Of the residual.
const STREAMS: u32 = 4;
const OUTPUT_GROUPS: u32 = 2;
const INDEXER_HEADS: u32 = 16;
const INDEXER_HEAD: u32 = 128;
/// Layers that compress by this ratio overlap their blocks, and choose among them with an indexer.
const FINE: u32 = 4;
const COARSE: u32 = 128;

fn mixer(layout: &mut Layout, name: &str, mixes: u32, scales: u32) {
    let streams = STREAMS * layout.spec.width;
    layout.matrix(&format!("{name}_fn"), &[streams, mixes]);
    layout.floats(&format!("{name}_base.weight"), &[mixes], BIAS);
    layout.floats(&format!("{name}_scale.weight"), &[scales], around(0.5, 0.1));
}

fn compressor(layout: &mut Layout, name: &str, head: u32, ratio: u32) {
    let rows = if ratio == FINE { 2 * head } else { head };
    for part in ["kv", "gate"] {
        layout.matrix(&format!("{name}_{part}"), &[layout.spec.width, rows]);
    }
    layout.floats(&format!("{name}_ape.weight"), &[rows, ratio], BIAS);
    layout.norm(&format!("{name}_norm"), head);
}

pub fn deepseek4(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "deepseek4");
    let Spec { width, heads, .. } = *spec;
    let (head, rank) = (4 * spec.head_size, 2 * spec.head_size);
    let ratios = layout.repeated(&[0, FINE, COARSE, FINE]);
    keys!(layout, {
        "attention.head_count_kv": 1u32,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.q_lora_rank": rank,
        "attention.output_lora_rank": rank,
        "attention.output_group_count": OUTPUT_GROUPS,
        "attention.indexer.head_count": INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_HEAD,
        "attention.indexer.top_k": 64u32,
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.compress_ratios": ratios.clone(),
        "attention.compress_rope_freq_base": 160_000f32,
        "rope.dimension_count": spec.head_size,
        "hash_layer_count": 1u32,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20u32,
        "hyper_connection.epsilon": 1e-6f32,
        "expert_gating_func": SQRT_SOFTPLUS,
        "expert_weights_scale": 1.5f32,
        "expert_weights_norm": true,
        // Far lower than the real model's, so that it cuts into values of size one.
        "swiglu_clamp_exp": 1f32,
    });
    mixer(&mut layout, "output_hc", STREAMS, 1);
    layout.decoder(|layout, layer| {
        layout.norms(&["attn_norm", "ffn_norm"]);
        for name in ["hc_attn", "hc_ffn"] {
            mixer(layout, name, (2 + STREAMS) * STREAMS, 3);
        }
        layout.floats("attn_sinks.weight", &[heads], around(2.0, 0.1));
        layout.matrix("attn_q_a", &[width, rank]);
        layout.norm("attn_q_a_norm", rank);
        layout.matrix("attn_q_b", &[rank, heads * head]);
        layout.matrix("attn_kv", &[width, head]);
        layout.norm("attn_kv_a_norm", head);
        let grouped = [heads * head / OUTPUT_GROUPS, OUTPUT_GROUPS * rank];
        layout.matrix("attn_output_a", &grouped);
        layout.closing_matrix("attn_output_b", OUTPUT_GROUPS * rank);
        let ratio = ratios[layer as usize];
        if ratio > 0 {
            compressor(layout, "attn_compressor", head, ratio);
        }
        if ratio == FINE {
            compressor(layout, "indexer_compressor", INDEXER_HEAD, ratio);
            layout.matrix("indexer.proj", &[width, INDEXER_HEADS]);
            layout.matrix("indexer.attn_q_b", &[rank, INDEXER_HEADS * INDEXER_HEAD]);
        }
        layout.router();
        let experts = spec.experts;
        if layer == 0 {
            let (name, dims) = (
                "ffn_gate_tid2eid.weight",
                [spec.experts_used, spec.vocabulary],
            );
            layout.add(name, TensorType::I32, &dims, Fill::Choices { experts });
        } else {
            layout.bias("exp_probs_b", &[experts]);
        }
        layout.experts(Gate::Apart);
        layout.shared_expert(Gate::Apart);
    })
}
