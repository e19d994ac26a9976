//! Samples an answer's tokens.

use berth_ggml::{Model, Sampler, SamplerOptions, Token, Vocab};
use berth_protocol::{Finish, Sampling};

use super::logprobs;
use crate::wire::{Answers, Next, Sampled};

pub struct Defaults {
    recommended: SamplerOptions,
    /// The tokens that end an answer.
    endings: Vec<Token>,
    /// Those that its file says are never to be sampled.
    suppressed: Vec<Token>,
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
            suppressed: vocab
                .suppressed()
                .into_iter()
                .filter(|&token| vocab.contains(token))
                .collect(),
        }
    }

    fn options(&self, asked: &Sampling, choice: u32, limit: usize) -> SamplerOptions {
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

/// For one choice.
pub struct Picker {
    sampler: Sampler,
    choice: u32,
    alternatives: Option<u32>,
    limit: u32,
    count: u32,
    /// The logits with some tokens ruled out.
    masked: Vec<f32>,
}

impl Picker {
    pub fn new(vocab: Vocab, defaults: &Defaults, answers: &Answers, choice: u32) -> Self {
        Self {
            sampler: Sampler::new(
                vocab,
                defaults.options(&answers.sampling, choice, answers.limit),
            ),
            choice,
            alternatives: answers.logprobs,
            limit: answers.limit as u32,
            count: 0,
            masked: Vec::new(),
        }
    }

    pub fn pick(
        &mut self,
        vocab: Vocab,
        defaults: &Defaults,
        logits: &[f32],
        next: Next,
    ) -> Result<Sampled, &'static str> {
        let picked = next.forced.or_else(|| self.sample(defaults, logits, &next));
        // An answer that is complete has no token left if those that end it are ruled out.
        if picked.is_none() && (next.mask.is_none() || logits.iter().any(|logit| logit.is_nan())) {
            return Err("the model gave no usable logits; its file may be damaged");
        }
        self.count += u32::from(picked.is_some());
        let token = picked.filter(|&token| !vocab.ends_answer(token));
        token.inspect(|&token| self.sampler.accept(token));
        Ok(Sampled {
            choice: self.choice,
            token,
            logprobs: token
                .zip(self.alternatives)
                .map(|(token, count)| logprobs::of(logits, token, count as usize, vocab)),
            finish: match token {
                Some(_) => (self.count == self.limit).then_some(Finish::Length),
                None => Some(Finish::End),
            },
            count: self.count,
        })
    }

    fn sample(&mut self, defaults: &Defaults, logits: &[f32], next: &Next) -> Option<Token> {
        if next.mask.is_none() && defaults.suppressed.is_empty() {
            return self.sampler.pick(logits);
        }
        logits.clone_into(&mut self.masked);
        next.mask
            .iter()
            .for_each(|mask| mask.apply(&mut self.masked));
        let is_likeliest =
            |token: Token| logits.iter().all(|&other| other <= logits[token as usize]);
        let unwanted = match next.unprompted.iter().any(|&token| is_likeliest(token)) {
            true => &[][..],
            false => &next.unprompted,
        };
        for &token in defaults.suppressed.iter().chain(unwanted) {
            self.masked[token as usize] = f32::NEG_INFINITY;
        }
        self.sampler.pick(&self.masked)
    }
}
