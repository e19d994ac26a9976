//! Nemotron's hybrid of Mamba-2, attention and ungated experts.

use super::{CONVOLUTION, DECAYS};
use crate::layout::{Gate, Layout, NORM, keys};
use crate::{Recurrence, Spec};

fn mamba2(layout: &mut Layout) {
    let Recurrence {
        key_heads: groups,
        value_heads: heads,
        head_size,
    } = layout.spec.recurrence;
    let inner = heads * head_size;
    let channels = inner + 2 * groups * head_size;
    keys!(layout, {
        "ssm.conv_kernel": CONVOLUTION,
        "ssm.inner_size": inner,
        "ssm.state_size": head_size,
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
    });
    layout.matrix("ssm_in", &[layout.spec.width, inner + channels + heads]);
    layout.float_matrix("ssm_conv1d", &[CONVOLUTION, channels]);
    layout.bias("ssm_conv1d", &[channels]);
    layout.bias("ssm_dt", &[heads]);
    layout.floats("ssm_a", &[1, heads], DECAYS);
    layout.floats("ssm_d", &[1, heads], NORM);
    layout.floats("ssm_norm.weight", &[inner / groups, groups], NORM);
    layout.closing_matrix("ssm_out", inner);
}

/// `latent` is the width that the experts work at, if it is not the model's.
pub fn nemotron_h_moe(spec: &Spec, latent: Option<u32>) -> Layout<'_> {
    let mut layout = Layout::new(spec, "nemotron_h_moe");
    keys!(layout, {
        "feed_forward_length": layout.repeated(&[0, spec.ffn]),
        "attention.head_count_kv": layout.repeated(&[0, 0, spec.kv_heads, 0]),
        "attention.layer_norm_epsilon": 1e-5f32,
        "moe_latent_size": latent.unwrap_or(0),
    });
    layout.decoder(|layout, layer| {
        layout.norms(&["attn_norm"]);
        match layer % 4 {
            0 => mamba2(layout),
            2 => layout.attention(),
            _ => {
                layout.sigmoid_router();
                layout.experts_of_width(Gate::None, latent.unwrap_or(spec.width));
                layout.shared_expert(Gate::None);
                if let Some(latent) = latent {
                    layout.matrix("ffn_latent_down", &[spec.width, latent]);
                    layout.matrix("ffn_latent_up", &[latent, spec.width]);
                }
            }
        }
    })
}
