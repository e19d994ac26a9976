//! Turns a request into tokens and a sampler, or says what is wrong with it.

use berth_ggml::{Model, Sampler, SamplerOptions, Template, Token, Vocab};
use serde_json::json;

use super::control_tokens::ControlTokens;
use super::request::Request;
use super::text::TextStream;
use crate::protocol::{Generation, Message, Prompt, Refusal, Sampling};

pub struct Intake<'m> {
    vocab: Vocab<'m>,
    template: berth_ggml::Result<Template>,
    control: ControlTokens,
    context: u32,
    /// No prompt of more bytes fits the context, so none is worth tokenising.
    most_bytes: usize,
    defaults: SamplerOptions,
    /// The tokens that end an answer.
    endings: Vec<Token>,
}

impl From<berth_ggml::Error> for Refusal {
    fn from(error: berth_ggml::Error) -> Self {
        Self::Invalid(error.0)
    }
}

impl<'m> Intake<'m> {
    pub fn new(model: &'m Model, context: u32) -> Self {
        let vocab = model.vocab();
        let tokens = || 0..vocab.size() as Token;
        let longest_token = tokens()
            .map(|token| vocab.bytes(token, true).len())
            .max()
            .unwrap_or(0);
        let recommended = |key: &str, or: f32| {
            let value = model
                .metadata(&format!("general.sampling.{key}"))
                .and_then(|value| value.parse().ok());
            value
                .filter(|value: &f32| value.is_finite() && *value >= 0.0)
                .unwrap_or(or)
        };
        Self {
            vocab,
            template: Template::of(model),
            control: ControlTokens::new(vocab.control_tokens()),
            context,
            most_bytes: context as usize * longest_token.max(1),
            defaults: SamplerOptions {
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
                longest_answer: context,
            },
            endings: tokens().filter(|&token| vocab.ends_answer(token)).collect(),
        }
    }

    pub fn prepare(&self, id: u64, generation: Generation) -> Result<Request, Refusal> {
        let tokens = match generation.prompt {
            Prompt::Chat(messages) => self.chat(&messages)?,
            Prompt::Text(text) => {
                self.check_size(text.len())?;
                self.tokenize(&text, |piece| piece.to_owned())?
            }
            Prompt::Tokens(tokens) => tokens,
        };
        self.check_known("the prompt", tokens.iter().copied())?;
        if tokens.is_empty() {
            return Err(Refusal::Invalid(
                "the prompt is empty, and this model has no start token to go on from".into(),
            ));
        }
        let room = (self.context as usize)
            .checked_sub(tokens.len())
            .filter(|&room| room > 0);
        let room = room.ok_or(Refusal::TooLong {
            prompt: tokens.len() as u64,
            context: self.context,
        })?;
        let limit = generation
            .max_tokens
            .map_or(room, |most| room.min(most as usize));
        let sampler = self.sampler(generation.sampling, limit)?;
        Ok(Request::new(
            id,
            tokens,
            limit,
            sampler,
            TextStream::new(generation.stop),
            generation.logprobs,
        ))
    }

    fn check_size(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes <= self.most_bytes {
            return Ok(());
        }
        Err(Refusal::Invalid(format!(
            "the prompt has {bytes} bytes, more than the model's context of {} tokens can hold. Shorten the \
             prompt, or raise `context` for this model",
            self.context
        )))
    }

    fn check_known(
        &self,
        place: &str,
        mut tokens: impl Iterator<Item = Token>,
    ) -> Result<(), Refusal> {
        match tokens.find(|&token| !self.vocab.contains(token)) {
            Some(token) => {
                let last = self.vocab.size() - 1;
                Err(Refusal::Invalid(format!(
                    "{place} holds token {token}, and the model's tokens run from 0 to {last}"
                )))
            }
            None => Ok(()),
        }
    }

    fn chat(&self, messages: &[Message]) -> Result<Vec<Token>, Refusal> {
        let template = (self.template.as_ref()).map_err(|error| {
            Refusal::Invalid(format!(
                "{error}; send a prompt of your own to /v1/completions"
            ))
        })?;
        let texts = || {
            messages
                .iter()
                .flat_map(|message| [message.role.as_str(), &message.content])
        };
        self.check_size(texts().map(str::len).sum())?;
        let disguise = self.control.disguise_for(texts());
        let hidden = messages.iter().map(|message| json!({"role": disguise.hide(&message.role), "content": disguise.hide(&message.content)}));
        self.tokenize(&template.render(&hidden.collect())?, |piece| {
            disguise.reveal(piece)
        })
    }

    /// `restore` gives the true text of what lies between two control tokens.
    fn tokenize(
        &self,
        text: &str,
        restore: impl Fn(&str) -> String,
    ) -> Result<Vec<Token>, Refusal> {
        let mut tokens = Vec::new();
        for (piece, control) in self.control.split(text) {
            tokens.extend(self.vocab.tokenize(&restore(piece), false)?);
            tokens.extend(control);
        }
        if let Some(start) = self
            .vocab
            .start()
            .filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        Ok(tokens)
    }

    fn sampler(&self, asked: Sampling, limit: usize) -> Result<Sampler, Refusal> {
        self.check_known(
            "`logit_bias`",
            asked.logit_bias.iter().map(|&(token, _)| token),
        )?;
        let mut logit_bias = asked.logit_bias;
        if asked.ignore_eos {
            logit_bias.extend(self.endings.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        let usual = &self.defaults;
        let options = SamplerOptions {
            temperature: asked.temperature.unwrap_or(usual.temperature),
            top_k: asked.top_k.unwrap_or(usual.top_k),
            top_p: asked.top_p.unwrap_or(usual.top_p),
            min_p: asked.min_p.unwrap_or(usual.min_p),
            repeat_penalty: asked.repeat_penalty.unwrap_or(usual.repeat_penalty),
            presence_penalty: asked.presence_penalty.unwrap_or(usual.presence_penalty),
            frequency_penalty: asked.frequency_penalty.unwrap_or(usual.frequency_penalty),
            seed: asked.seed.unwrap_or_else(rand::random),
            logit_bias,
            longest_answer: limit as u32,
        };
        Ok(Sampler::new(self.vocab, options))
    }
}
