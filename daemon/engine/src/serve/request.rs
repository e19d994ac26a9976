//! One choice of a task, from its prompt to its last token.

use std::sync::Arc;

use berth_ggml::{Sampler, Token, Vocab};

use super::chat::{Guide, Parts, Rules};
use super::logprobs;
use crate::protocol::{Finish, Generation, Piece, Refusal};

pub struct Request<'m> {
    /// The task's.
    pub id: u64,
    pub choice: u32,
    /// The prompt, then the answer so far.
    pub tokens: Vec<Token>,
    /// How much of the prompt was in the cache when it first had a turn.
    pub cached: Option<usize>,
    pub goal: Goal<'m>,
}

pub enum Goal<'m> {
    Answer(Box<Writer<'m>>),
    /// Of this many values.
    Embedding(usize),
}

/// Picks an answer's tokens, and says what they spell.
pub struct Writer<'m> {
    vocab: Vocab<'m>,
    rules: Arc<Rules>,
    sampler: Sampler,
    guide: Guide<'m>,
    parts: Parts,
    alternatives: Option<u32>,
    /// The most tokens of the answer.
    limit: usize,
    pub written: usize,
}

impl Request<'_> {
    /// How many more tokens the answer may have.
    pub fn tokens_left(&self) -> usize {
        match &self.goal {
            Goal::Answer(writer) => writer.limit - writer.written,
            Goal::Embedding(_) => 0,
        }
    }

    pub fn embeds(&self) -> bool {
        matches!(self.goal, Goal::Embedding(_))
    }

    /// Takes the logits after its last token, or its embedding.
    pub fn advance(&mut self, output: &[f32]) -> Result<Vec<Piece>, &'static str> {
        match &mut self.goal {
            Goal::Answer(writer) => writer.write(output, &mut self.tokens),
            Goal::Embedding(width) => Ok(vec![Piece::Embedding(of_length_one(&output[..*width])?)]),
        }
    }
}

impl<'m> Writer<'m> {
    pub fn new(
        vocab: Vocab<'m>,
        rules: Arc<Rules>,
        sampler: Sampler,
        asked: &Generation,
        limit: usize,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            vocab,
            sampler,
            guide: Guide::new(rules.clone(), vocab)?,
            parts: Parts::new(rules.clone(), asked.stop.clone()),
            rules,
            alternatives: asked.logprobs,
            limit,
            written: 0,
        })
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.guide.reasoning_tokens()
    }

    fn write(
        &mut self,
        logits: &[f32],
        tokens: &mut Vec<Token>,
    ) -> Result<Vec<Piece>, &'static str> {
        let picked = self.guide.pick(&mut self.sampler, logits)?;
        tokens.extend(picked);
        self.written += usize::from(picked.is_some());
        let Some(token) = picked.filter(|&token| !self.vocab.ends_answer(token)) else {
            return self.parts.push(&[], None, Some(Finish::End));
        };
        let bytes = self.rules.spell(token, self.vocab);
        self.sampler.accept(token);
        self.guide.accept(token, &bytes)?;
        let logprobs = self
            .alternatives
            .map(|count| logprobs::of(logits, token, count as usize, self.vocab));
        self.parts.push(
            &bytes,
            logprobs,
            (self.written >= self.limit).then_some(Finish::Length),
        )
    }
}

fn of_length_one(values: &[f32]) -> Result<Vec<f32>, &'static str> {
    let length = values
        .iter()
        .map(|&value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt();
    if !length.is_normal() {
        return Err("the model gave no usable embedding; its file may be damaged");
    }
    Ok(values
        .iter()
        .map(|&value| (f64::from(value) / length) as f32)
        .collect())
}
