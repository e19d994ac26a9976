//! Generated models with the sizes of real ones.

use berth_test_models::{Family, Recurrence, Spec, TensorType};

pub const QWEN_LAYERS: u32 = 48;
/// Of the real model's 40. These take 6 GiB, which leaves room for the peer's repacked copy.
pub const HYBRID_LAYERS: u32 = 12;
pub const GRANITE_LAYERS: u32 = 24;

/// Qwen3-30B-A3B's sizes. As in Q4_K_M, half of the down matrices are Q6_K.
pub fn qwen_shape(layers: u32) -> Spec {
    let finer = (0..layers).step_by(2);
    Spec {
        layers,
        width: 2048,
        heads: 32,
        kv_heads: 4,
        head_size: 128,
        ffn: 768,
        experts: 128,
        experts_used: 8,
        skew: 3.0,
        context: 40_960,
        vocabulary: 151_936,
        weights: TensorType::Q4_K,
        down_weights: finer.map(|layer| (layer, TensorType::Q6_K)).collect(),
        ..Spec::moe()
    }
}

/// Qwen3.5-35B-A3B's graph and widths.
pub fn hybrid_shape(layers: u32) -> Spec {
    Spec {
        family: Family::Qwen35,
        heads: 16,
        kv_heads: 2,
        head_size: 256,
        recurrence: Recurrence {
            key_heads: 16,
            value_heads: 32,
            head_size: 128,
        },
        ffn: 512,
        experts: 256,
        context: 262_144,
        vocabulary: 248_320,
        ..qwen_shape(layers)
    }
}

/// Granite 3.1 1B-A400M's sizes, for types that take long to quantise.
pub fn granite_shape(layers: u32) -> Spec {
    Spec {
        width: 1024,
        heads: 16,
        kv_heads: 8,
        head_size: 64,
        ffn: 512,
        experts: 32,
        skew: 1.0,
        context: 131_072,
        vocabulary: 49_155,
        ..qwen_shape(layers)
    }
}

#[cfg(test)]
mod tests {
    use berth_test_models::Shape;

    use super::*;

    #[test]
    fn the_hybrid_has_the_tensors_and_keys_of_the_real_model() {
        let (real, ours) = (Shape::named("qwen3.5-35b-a3b"), hybrid_shape(40).shape());
        let sizes = |shape: &Shape| {
            let tensors = shape.tensors.iter().cloned();
            let mut sizes: Vec<_> = tensors.map(|tensor| (tensor.name, tensor.dims)).collect();
            sizes.sort();
            sizes
        };
        assert_eq!(sizes(&ours), sizes(&real));
        for key in [
            "expert_used_count",
            "ssm.group_count",
            "rope.dimension_count",
            "rope.dimension_sections",
        ] {
            let [ours, real] = [&ours, &real].map(|shape| shape.metadata.of_architecture(key));
            assert_eq!(ours, Some(real.unwrap()), "{key}");
        }
    }
}
