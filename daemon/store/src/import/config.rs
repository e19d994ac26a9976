//! The architecture, from `config.json`. A key that is left out has transformers' default, and one
//! that transformers does not read for these families changes nothing here either.

use std::f64::consts::TAU;

use serde_json::json;

use super::document::{CONFIG, Document};
use super::error::{Result, refuse};
use crate::gguf::{Metadata, Value};

pub struct Config {
    pub layers: u32,
    pub width: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub ffn: u32,
    pub vocabulary: u32,
    pub tied: bool,
    pub attention_bias: bool,
    pub ffn_bias: bool,
    pub granite: Option<Granite>,
    context: u32,
    epsilon: f64,
    rope_base: f64,
    rope_scaling: RopeScaling,
}

pub struct Granite {
    pub experts: u32,
    experts_used: u32,
    /// Under their GGUF keys.
    multipliers: Vec<(&'static str, f64)>,
}

enum RopeScaling {
    None,
    Linear(f64),
    /// Stretches the waves that turn fewer than `low` times within the original context, leaves
    /// those that turn more than `high` times, and blends between the two.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

/// From 1 up to `most`, which is the engine's limit or far above any real model's.
fn count(config: &Document, key: &str, default: Option<u32>, most: u32) -> Result<u32> {
    let count = config
        .get(key)?
        .or(default)
        .filter(|count| (1..=most).contains(count));
    count.map_or_else(|| config.unsupported(key), Ok)
}

fn positive(config: &Document, key: &str, default: Option<f64>) -> Result<f64> {
    let number = config.get(key)?.or(default).filter(|&number| number > 0.0);
    number.map_or_else(|| config.unsupported(key), Ok)
}

impl Config {
    pub fn read(config: &Document) -> Result<Self> {
        let (class, granite) = match config.require("model_type")? {
            "llama" => ("LlamaForCausalLM", None),
            "granitemoe" => ("GraniteMoeForCausalLM", Some(Granite::read(config)?)),
            other => {
                return refuse(format!(
                    "{CONFIG} has model_type = {other:?}, and only Llama and Granite-MoE models are converted"
                ));
            }
        };
        config.allow("architectures", &[json!([class])])?;
        config.allow("hidden_act", &[json!("silu"), json!("swish")])?;
        config.allow("rope_interleaved", &[json!(false)])?;
        for key in [
            "quantization_config",
            "quantization",
            "auto_map",
            "sliding_window",
            "layer_types",
        ] {
            config.allow(key, &[])?;
        }
        // transformers 5 writes the second.
        let rope = if config.value("rope_scaling").is_null() {
            "rope_parameters"
        } else {
            "rope_scaling"
        };
        for key in [
            "partial_rotary_factor",
            &format!("{rope}.partial_rotary_factor"),
        ] {
            config.allow(key, &[json!(1)])?;
        }
        let older_base = positive(config, "rope_theta", Some(10_000.0))?;

        let width = count(config, "hidden_size", None, 1 << 20)?;
        let heads = count(config, "num_attention_heads", None, 1 << 10)?;
        let kv_heads = count(config, "num_key_value_heads", Some(heads), heads)?;
        let head_size = count(config, "head_dim", Some(width / heads), 1 << 12)?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return refuse(format!(
                "{CONFIG} has {heads} heads of size {head_size} over {kv_heads} key-value heads"
            ));
        }
        Ok(Self {
            layers: count(config, "num_hidden_layers", None, 512)?,
            width,
            heads,
            kv_heads,
            head_size,
            ffn: count(config, "intermediate_size", None, 1 << 20)?,
            vocabulary: count(config, "vocab_size", None, 1 << 20)?,
            tied: config.get("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: config.get("attention_bias")?.unwrap_or(false),
            ffn_bias: config.get("mlp_bias")?.unwrap_or(false),
            granite,
            context: count(config, "max_position_embeddings", Some(2048), 1 << 30)?,
            epsilon: positive(config, "rms_norm_eps", Some(1e-6))?,
            rope_base: positive(config, &format!("{rope}.rope_theta"), Some(older_base))?,
            rope_scaling: RopeScaling::read(config, rope)?,
        })
    }

    pub fn metadata(&self) -> Metadata {
        let architecture = if self.granite.is_some() {
            "granitemoe"
        } else {
            "llama"
        };
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", architecture);
        let mut set =
            |key: &str, value: Value| metadata.set(format!("{architecture}.{key}"), value);
        let float = |number: f64| Value::F32(number as f32);
        if let RopeScaling::Linear(factor) = self.rope_scaling {
            set("rope.scaling.type", "linear".into());
            set("rope.scaling.factor", float(factor));
        }
        for (key, count) in [
            ("block_count", self.layers),
            ("context_length", self.context),
            ("embedding_length", self.width),
            ("feed_forward_length", self.ffn),
            ("vocab_size", self.vocabulary),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", self.head_size),
        ] {
            set(key, count.into());
        }
        set("attention.layer_norm_rms_epsilon", float(self.epsilon));
        set("rope.freq_base", float(self.rope_base));
        if let Some(granite) = &self.granite {
            set("expert_count", granite.experts.into());
            set("expert_used_count", granite.experts_used.into());
            for &(key, number) in &granite.multipliers {
                set(key, float(number));
            }
        }
        metadata
    }

    /// What the engine divides each rotary frequency by, as F32. Empty if all stay as they are.
    pub fn rope_factors(&self) -> Vec<u8> {
        let RopeScaling::Llama3 {
            factor,
            low,
            high,
            original_context,
        } = self.rope_scaling
        else {
            return Vec::new();
        };
        let divisor = |pair: u32| {
            let frequency = self
                .rope_base
                .powf(-f64::from(2 * pair) / f64::from(self.head_size));
            let kept = ((original_context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 / (kept + (1.0 - kept) / factor)) as f32
        };
        (0..self.head_size / 2)
            .flat_map(|pair| divisor(pair).to_le_bytes())
            .collect()
    }
}

impl Granite {
    fn read(config: &Document) -> Result<Self> {
        let experts = count(config, "num_local_experts", Some(8), 512)?;
        let multipliers = [
            ("attention.scale", "attention_multiplier"),
            ("embedding_scale", "embedding_multiplier"),
            ("residual_scale", "residual_multiplier"),
            ("logit_scale", "logits_scaling"),
        ];
        let multiplier = |(ours, theirs)| Ok((ours, positive(config, theirs, Some(1.0))?));
        Ok(Self {
            experts,
            experts_used: count(config, "num_experts_per_tok", Some(2), experts)?,
            multipliers: multipliers
                .into_iter()
                .map(multiplier)
                .collect::<Result<_>>()?,
        })
    }
}

impl RopeScaling {
    fn read(config: &Document, table: &str) -> Result<Self> {
        let number = |key: &str| positive(config, &format!("{table}.{key}"), None);
        let kind = config
            .get(&format!("{table}.rope_type"))?
            .or(config.get(&format!("{table}.type"))?);
        match kind {
            None if config.value(table)["factor"].is_null() => Ok(Self::None),
            Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear(number("factor")?)),
            Some("llama3") if number("low_freq_factor")? < number("high_freq_factor")? => {
                Ok(Self::Llama3 {
                    factor: number("factor")?,
                    low: number("low_freq_factor")?,
                    high: number("high_freq_factor")?,
                    original_context: number("original_max_position_embeddings")?,
                })
            }
            _ => config.unsupported(table),
        }
    }
}
