//! Gemma 4, which runs a dense block beside the experts of each layer.

use super::SLIDING_WINDOW;
use crate::Spec;
use crate::layout::{Gate, Layout, NORM, SCALE, around, keys};
use crate::weights::Fill;

const NORMS: [&str; 5] = [
    "attn_norm",
    "ffn_norm",
    "pre_ffw_norm_2",
    "post_ffw_norm_1",
    "post_ffw_norm_2",
];

pub fn gemma4(spec: &Spec) -> Layout<'_> {
    let mut layout = Layout::new(spec, "gemma4");
    let (width, root) = (spec.width, (spec.width as f32).sqrt());
    let slides = layout.repeated(&[true, true, true, false]);
    // The count and the size of a layer's KV heads. Those that see everything are few and large.
    let kv = |slides| match slides {
        true => (spec.kv_heads, spec.head_size),
        false => (spec.kv_heads.div_ceil(2), 2 * spec.head_size),
    };
    let large = kv(false).1;
    keys!(layout, {
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.sliding_window_pattern": slides.clone(),
        "attention.head_count_kv": slides.iter().map(|&slides| kv(slides).0).collect::<Vec<_>>(),
        "attention.key_length": large,
        "attention.value_length": large,
        "attention.key_length_swa": spec.head_size,
        "attention.value_length_swa": spec.head_size,
        "attention.shared_kv_layers": 0u32,
        "rope.dimension_count": large,
        "rope.dimension_count_swa": spec.head_size,
        "rope.freq_base": 1e6f32,
        "rope.freq_base_swa": 1e4f32,
        "embedding_length_per_layer_input": 0u32,
        "final_logit_softcapping": 30f32,
    });
    // The graph scales it up again.
    layout.input_table(1.0 / root);
    // Only a quarter of a large head is rotated.
    let factors = Fill::Curve(|place| if place < 0.25 { 1.0 } else { 1e30 });
    layout.floats("rope_freqs.weight", &[large / 2], factors);
    layout.layers(|layout, layer| {
        let slides = slides[layer as usize];
        let (kv_heads, head) = kv(slides);
        layout.norms(&NORMS);
        // These set the size of what the layer adds to the residual.
        let gain = layout.residual_gain();
        for name in ["post_attention_norm.weight", "post_ffw_norm.weight"] {
            layout.floats(name, &[width], around(gain, gain / 10.0));
        }
        layout.matrix("attn_q", &[width, spec.heads * head]);
        layout.matrix("attn_k", &[width, kv_heads * head]);
        // Elsewhere the keys serve as values too.
        if slides {
            layout.matrix("attn_v", &[width, kv_heads * head]);
        }
        layout.closing_matrix("attn_output", spec.heads * head);
        // The graph does not scale the scores.
        let scale = 1.0 / (head as f32).sqrt();
        layout.floats("attn_q_norm.weight", &[head], around(scale, scale / 10.0));
        layout.norm("attn_k_norm", head);
        layout.floats("layer_output_scale.weight", &[1], NORM);
        layout.dense_ffn(spec.ffn);
        layout.router();
        layout.floats("ffn_gate_inp.scale", &[width], around(root, 0.1));
        layout.experts(Gate::Merged);
        layout.floats("ffn_down_exps.scale", &[spec.experts], SCALE);
    });
    layout.norms(&["output_norm"]);
    layout.output_table();
    layout
}
