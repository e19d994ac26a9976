//! Settles a request's sampling settings.

use berth_ggml::{Model, SamplerOptions, Token};
use berth_protocol::Sampling;

pub struct Defaults {
    recommended: SamplerOptions,
    /// The tokens that end an answer.
    endings: Vec<Token>,
}

impl Defaults {
    pub fn of(model: &Model) -> Self {
        let vocab = model.vocab();
        let recommended = |key: &str, or: f32| {
            let value = model
                .metadata(&format!("general.sampling.{key}"))
                .and_then(|value| value.parse().ok());
            value
                .filter(|value: &f32| value.is_finite() && *value >= 0.0)
                .unwrap_or(or)
        };
        Self {
            recommended: SamplerOptions {
                temperature: recommended("temp", 0.8),
                top_k: recommended("top_k", 40.0) as u32,
                top_p: recommended("top_p", 0.95),
                min_p: recommended("min_p", 0.05),
                repeat_penalty: Some(recommended("penalty_repeat", 1.0))
                    .filter(|&penalty| penalty > 0.0)
                    .unwrap_or(1.0),
                presence_penalty: 0.0,
                frequency_penalty: 0.0,
                seed: 0,
                logit_bias: Vec::new(),
                longest_answer: 0,
            },
            endings: (0..vocab.size() as Token)
                .filter(|&token| vocab.ends_answer(token))
                .collect(),
        }
    }

    pub fn options(&self, asked: &Sampling, choice: u32, limit: usize) -> SamplerOptions {
        let mut logit_bias = asked.logit_bias.clone();
        if asked.ignore_eos {
            logit_bias.extend(self.endings.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        let usual = &self.recommended;
        SamplerOptions {
            temperature: asked.temperature.unwrap_or(usual.temperature),
            top_k: asked.top_k.unwrap_or(usual.top_k),
            top_p: asked.top_p.unwrap_or(usual.top_p),
            min_p: asked.min_p.unwrap_or(usual.min_p),
            repeat_penalty: asked.repeat_penalty.unwrap_or(usual.repeat_penalty),
            presence_penalty: asked.presence_penalty.unwrap_or(usual.presence_penalty),
            frequency_penalty: asked.frequency_penalty.unwrap_or(usual.frequency_penalty),
            // Far apart, so that the choices of one seed are not those of the next.
            seed: asked.seed.map_or_else(rand::random, |seed| {
                seed.wrapping_add(u64::from(choice) * 0x9e37_79b9)
            }),
            logit_bias,
            longest_answer: limit as u32,
        }
    }
}
