//! Qwen's hybrids of gated delta net and attention.

use super::{CONVOLUTION, DECAYS};
use crate::layout::{Gate, Layout, around, keys};
use crate::tokenizer::END_OF_TURN;
use crate::{Recurrence, Spec};

/// The last layer of each this many attends.
const INTERVAL: u32 = 4;
/// Of the residual, in a model with hyper-connections.
const STREAMS: u32 = 4;
const MIXER_RANK: u32 = 32;
const INDEXER_HEADS: u32 = 4;
const INDEXER_HEAD: u32 = 128;
const NGRAM_LAYER: u32 = 1;
const NGRAM_HEADS: u32 = 4;
/// Of the n-gram table, for each head.
const NGRAM_ROWS: u32 = 1009;

fn is_recurrent(layer: u32) -> bool {
    !(layer + 1).is_multiple_of(INTERVAL)
}

fn hybrid<'s>(spec: &'s Spec, architecture: &'static str) -> Layout<'s> {
    let mut layout = Layout::new(spec, architecture);
    let (sizes, rotated) = (spec.recurrence, spec.head_size / 4);
    keys!(layout, {
        "full_attention_interval": INTERVAL,
        "ssm.conv_kernel": CONVOLUTION,
        "ssm.state_size": sizes.head_size,
        "ssm.group_count": sizes.key_heads,
        "ssm.time_step_rank": sizes.value_heads,
        "ssm.inner_size": sizes.value_heads * sizes.head_size,
        "rope.dimension_count": rotated,
    });
    if architecture != "qwen3next" {
        // The pairs are shared out among time, height and width.
        let (pairs, third) = (rotated / 2, (rotated / 2).div_ceil(3));
        let sections = vec![third, third, pairs - 2 * third, 0];
        layout.set("rope.dimension_sections", sections);
    }
    layout
}

/// `decay` names the one or two matrices that give each head its two rates.
fn delta_net(layout: &mut Layout, decay: &[&str]) {
    let Recurrence {
        key_heads,
        value_heads,
        head_size,
    } = layout.spec.recurrence;
    let (width, values) = (layout.spec.width, value_heads * head_size);
    let channels = 2 * key_heads * head_size + values;
    layout.matrix("attn_qkv", &[width, channels]);
    layout.matrix("attn_gate", &[width, values]);
    layout.float_matrix("ssm_conv1d", &[CONVOLUTION, channels]);
    for name in decay {
        layout.matrix(name, &[width, 2 * value_heads / decay.len() as u32]);
    }
    layout.bias("ssm_dt", &[value_heads]);
    layout.floats("ssm_a", &[value_heads], DECAYS);
    layout.norm("ssm_norm", head_size);
    layout.closing_matrix("ssm_out", values);
}

const BETA_AND_ALPHA: &[&str] = &["ssm_beta", "ssm_alpha"];

/// A delta net if it is given its `decay`, or else attention; and then the experts.
fn block(layout: &mut Layout, decay: Option<&[&str]>, gate: Gate) {
    if let Some(decay) = decay {
        delta_net(layout, decay);
    } else {
        layout.attention_with_queries(2 * layout.spec.heads);
        layout.head_norms();
    }
    layout.router();
    layout.experts(gate);
    layout.shared_expert(Gate::Apart);
    layout.float_matrix("ffn_gate_inp_shexp", &[layout.spec.width]);
}

fn normed_block(layout: &mut Layout, decay: Option<&[&str]>, gate: Gate) {
    layout.norms(&["attn_norm", "post_attention_norm"]);
    block(layout, decay, gate);
}

pub fn qwen35moe(spec: &Spec, gate: Gate) -> Layout<'_> {
    hybrid(spec, "qwen35moe").decoder(|layout, layer| {
        normed_block(layout, is_recurrent(layer).then_some(BETA_AND_ALPHA), gate);
    })
}

pub fn qwen35moe_with_mtp(spec: &Spec) -> Layout<'_> {
    let mut layout = qwen35moe(spec, Gate::Merged);
    layout.draft_layer(|layout| normed_block(layout, None, Gate::Merged));
    layout
}

pub fn qwen3next(spec: &Spec) -> Layout<'_> {
    hybrid(spec, "qwen3next").decoder(|layout, layer| {
        let decay = is_recurrent(layer).then_some(&["ssm_ba"][..]);
        normed_block(layout, decay, Gate::Apart);
    })
}

pub fn qwen4exp(spec: &Spec) -> Layout<'_> {
    let mut layout = hybrid(spec, "qwen4exp");
    let (width, streams) = (spec.width, STREAMS * spec.width);
    let (heads, rows) = (0..u64::from(NGRAM_HEADS), u64::from(NGRAM_ROWS));
    keys!(layout, {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": MIXER_RANK,
        "attention.compress_ratios": layout.repeated(&[0u32, 0, 0, 4]),
        "attention.indexer.head_count": INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_HEAD,
        "attention.indexer.top_k": 256u32,
        "embedding_length_per_layer_input": width / NGRAM_HEADS,
        "ple.layers": vec![NGRAM_LAYER],
        "ple.ngram_size": 3u32,
        "ple.heads_per_ngram": NGRAM_HEADS / 2,
        "ple.conv_kernel": CONVOLUTION,
        "ple.eos_token_id": END_OF_TURN,
        "ple.layer_multipliers": vec![3u64, 5, 7],
        "ple.head_vocab_sizes": vec![rows; NGRAM_HEADS as usize],
        "ple.head_offsets": heads.map(|head| head * rows).collect::<Vec<_>>(),
    });
    let mixer = |layout: &mut Layout, name: &str| {
        // A sigmoid then takes about half of each value.
        layout.floats(&format!("{name}_norm.weight"), &[streams], around(2.0, 0.2));
        layout.matrix(&format!("{name}_down"), &[streams, MIXER_RANK]);
        layout.matrix(&format!("{name}_up"), &[MIXER_RANK, streams]);
    };
    layout.input_table(1.0);
    let table = [width / NGRAM_HEADS, NGRAM_HEADS * NGRAM_ROWS];
    let name = "per_layer_token_embd.weight";
    layout.add(name, spec.weights, &table, around(0.0, 1.0));
    layout.layers(|layout, layer| {
        for name in ["hc_attn", "hc_ffn"] {
            mixer(layout, name);
            layout.matrix(&format!("{name}_inject"), &[streams, STREAMS]);
        }
        let decay = is_recurrent(layer).then_some(BETA_AND_ALPHA);
        block(layout, decay, Gate::Apart);
        if layer == NGRAM_LAYER {
            layout.matrix("ple_key", &[width, streams]);
            layout.matrix("ple_value", &[width, width]);
            layout.float_matrix("ple_conv1d", &[CONVOLUTION, streams]);
            for name in ["ple_norm_key", "ple_norm_query", "ple_norm_conv"] {
                layout.norm(name, streams);
            }
        }
        if !is_recurrent(layer) {
            for (name, heads) in [("indexer.q", INDEXER_HEADS), ("indexer.k", 1)] {
                layout.matrix(&format!("{name}_proj"), &[width, heads * INDEXER_HEAD]);
                layout.norm(&format!("{name}_norm"), INDEXER_HEAD);
            }
        }
    });
    mixer(&mut layout, "output_hc");
    layout.output_table();
    layout
}
