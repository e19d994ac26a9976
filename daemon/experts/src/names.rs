//! The names that GGUF files give their tensors.

/// The one input table that every model has, and that the engine never reads lazily.
pub const EMBEDDINGS: &str = "token_embd.weight";
/// The one matrix that every layer's experts have.
pub const DOWN: &str = "ffn_down_exps.weight";
const MATRICES: [&str; 4] = ["gate", "up", "down", "gate_up"];
pub(crate) const ROLES: [&str; 3] = ["weight", "bias", "scale"];

/// A regular expression for the routed experts' tensors in these layers.
pub fn expert_pattern(layers: &[u32]) -> String {
    let layers: Vec<String> = layers.iter().map(u32::to_string).collect();
    format!(
        r"^blk\.({})\.ffn_({})_exps\.({})$",
        layers.join("|"),
        MATRICES.join("|"),
        ROLES.join("|")
    )
}

/// Splits `blk.7.attn_q.weight` into 7 and `attn_q.weight`.
pub fn in_layer(name: &str) -> Option<(u32, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// The layer of a tensor that holds routed experts; `None` for any other.
pub fn expert_layer(name: &str) -> Option<u32> {
    let (layer, rest) = in_layer(name)?;
    let (matrix, role) = rest.strip_prefix("ffn_")?.split_once("_exps.")?;
    (MATRICES.contains(&matrix) && ROLES.contains(&role)).then_some(layer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_routed_experts_are_recognised() {
        assert_eq!(expert_layer("blk.12.ffn_gate_up_exps.bias"), Some(12));
        assert_eq!(expert_layer("blk.0.ffn_down_exps.scale"), Some(0));
        for other in [
            "blk.1.ffn_norm_exps.weight",
            "blk.1.ffn_up_shexp.weight",
            "blk.1.ffn_up_exps.input_scale",
        ] {
            assert_eq!(expert_layer(other), None, "{other}");
        }
    }
}
