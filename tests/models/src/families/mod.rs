//! The metadata and tensors that the engine expects of each family.

mod bert;
mod deepseek4;
mod gemma;
mod latent;
mod nemotron;
mod qwen;
mod transformers;

use crate::Spec;
use crate::layout::{Gate, Layout};
use crate::weights::Fill;

/// In tokens, of the families that have one.
pub const SLIDING_WINDOW: u32 = 128;
/// The taps of a recurrent layer's convolution.
const CONVOLUTION: u32 = 4;
/// From a short memory to one of a thousand tokens, so that a stale state shows.
const DECAYS: Fill = Fill::Curve(|place| -(1e-4f32.powf(place)));

/// Hybrids, and families whose layers differ, have each kind of layer within the first four.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `llama`, or `deci` where layers differ in width.
    Dense,
    /// `llama` with gate, up and down experts.
    Moe,
    /// `hy_v3`: gate and up in one tensor, a sigmoid router and a shared expert.
    Merged,
    /// `gpt-oss`: expert biases, a clamped activation, and a sliding window in every other layer.
    Biased,
    /// `llama` with a `.scale` for each expert of gate, up and down.
    Scaled,
    /// `bert`, which embeds a whole input at once and writes no text.
    Encoder,
    /// `qwen35moe`: three layers of gated delta net to one of attention.
    Qwen35,
    /// The same with merged gate and up, and a layer for multi-token prediction.
    Qwen35Mtp,
    /// `qwen3next`: Qwen3.5's forerunner, whose recurrent state cannot be rolled back.
    Qwen3Next,
    /// `qwen4exp`: a hybrid with hyper-connections, sparse attention and an n-gram table.
    Qwen4Exp,
    /// `gemma4`: GeGLU, scaled down experts, a sliding window, and heads of two sizes.
    Gemma4,
    /// `glm4moe`: a dense first layer, and a layer for multi-token prediction.
    Glm4,
    /// `deepseek2`: latent attention, a dense first layer, and experts in groups.
    DeepSeek2,
    /// `mistral4`: latent attention, with merged gate and up.
    Mistral4,
    /// `nemotron_h_moe`: each layer is Mamba-2, attention or experts. These have no gate, and a
    /// squared ReLU.
    Nemotron,
    /// The same with experts of half the model's width.
    NemotronLatent,
    /// `minimax-m2`: norms over all heads together.
    MiniMax,
    /// `llama4`: the router weighs each expert's input instead of its output.
    Llama4,
    /// The same with one expert for a token, and every other layer dense.
    Llama4Top1,
    /// `deepseek4`: a clamped SwiGLU, compressed attention, and a layer routed by token id.
    DeepSeek4,
    /// `step35`: clamps after the SiLU in all layers but the first, and a sliding window.
    Step35,
    /// `kimi-k3`: an activation of tanh and sigmoid, in a hybrid with latent attention and experts.
    KimiK3,
}

impl Family {
    /// A plain transformer for each way of storing experts.
    pub const EXPERT_LAYOUTS: [Self; 4] = [Self::Moe, Self::Merged, Self::Biased, Self::Scaled];

    pub const WITH_EXPERTS: [Self; 20] = [
        Self::Moe,
        Self::Merged,
        Self::Biased,
        Self::Scaled,
        Self::Qwen35,
        Self::Qwen35Mtp,
        Self::Qwen3Next,
        Self::Qwen4Exp,
        Self::Gemma4,
        Self::Glm4,
        Self::DeepSeek2,
        Self::Mistral4,
        Self::Nemotron,
        Self::NemotronLatent,
        Self::MiniMax,
        Self::Llama4,
        Self::Llama4Top1,
        Self::DeepSeek4,
        Self::Step35,
        Self::KimiK3,
    ];
}

pub fn layout(spec: &Spec) -> Layout<'_> {
    assert!(
        spec.ffn_by_layer.is_empty() || spec.family == Family::Dense,
        "only dense layers may differ in width"
    );
    match spec.family {
        Family::Dense => transformers::dense(spec),
        Family::Moe => transformers::llama_moe(spec, false),
        Family::Scaled => transformers::llama_moe(spec, true),
        Family::Merged => transformers::hy_v3(spec),
        Family::Biased => transformers::gpt_oss(spec),
        Family::Glm4 => transformers::glm4moe(spec),
        Family::MiniMax => transformers::minimax_m2(spec),
        Family::Llama4 => transformers::llama4(spec, 1),
        Family::Llama4Top1 => transformers::llama4(spec, 2),
        Family::Step35 => transformers::step35(spec),
        Family::Encoder => bert::bert(spec),
        Family::Qwen35 => qwen::qwen35moe(spec, Gate::Apart),
        Family::Qwen35Mtp => qwen::qwen35moe_with_mtp(spec),
        Family::Qwen3Next => qwen::qwen3next(spec),
        Family::Qwen4Exp => qwen::qwen4exp(spec),
        Family::Gemma4 => gemma::gemma4(spec),
        Family::DeepSeek2 => latent::deepseek2(spec),
        Family::Mistral4 => latent::mistral4(spec),
        Family::KimiK3 => latent::kimi_k3(spec),
        Family::Nemotron => nemotron::nemotron_h_moe(spec, None),
        Family::NemotronLatent => nemotron::nemotron_h_moe(spec, Some(spec.width / 2)),
        Family::DeepSeek4 => deepseek4::deepseek4(spec),
    }
}
