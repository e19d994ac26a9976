//! One request, from its prompt to its last token.

use berth_ggml::{Sampler, Token, Vocab};

use super::logprobs;
use super::text::TextStream;
use crate::protocol::{Answer, Finish, TokenUsage};

pub struct Request {
    pub id: u64,
    /// The prompt, then the answer so far.
    pub tokens: Vec<Token>,
    /// How much of the prompt was in the cache when it first had a turn.
    pub cached: Option<usize>,
    prompt: usize,
    /// The most tokens of the answer.
    limit: usize,
    sampler: Sampler,
    text: TextStream,
    alternatives: Option<u32>,
}

impl Request {
    pub fn new(
        id: u64,
        tokens: Vec<Token>,
        limit: usize,
        sampler: Sampler,
        text: TextStream,
        alternatives: Option<u32>,
    ) -> Self {
        Self {
            id,
            prompt: tokens.len(),
            tokens,
            cached: None,
            limit,
            sampler,
            text,
            alternatives,
        }
    }

    /// How many more tokens the answer may have.
    pub fn tokens_left(&self) -> usize {
        self.prompt + self.limit - self.tokens.len()
    }

    /// Picks the next token and says what there is to say. Returns whether the request is over.
    pub fn advance(
        &mut self,
        logits: Option<&[f32]>,
        vocab: Vocab,
        mut say: impl FnMut(Answer),
    ) -> bool {
        if self.tokens_left() == 0 {
            say(self.done(Finish::Length));
            return true;
        }
        let Some((logits, token)) =
            logits.and_then(|logits| Some((logits, self.sampler.pick(logits)?)))
        else {
            say(Answer::Failed(
                "the model gave no usable logits; its file may be damaged, or not a text generator"
                    .into(),
            ));
            return true;
        };
        self.tokens.push(token);

        let (mut text, mut logprobs, mut stopped) =
            (String::new(), Vec::new(), vocab.ends_answer(token));
        if !stopped {
            (text, stopped) = self.text.push(&vocab.bytes(token, false));
            logprobs.extend(
                self.alternatives
                    .map(|count| logprobs::of(logits, token, count as usize, vocab)),
            );
        }
        let finish = if stopped {
            Some(Finish::Stop)
        } else {
            (self.tokens_left() == 0).then_some(Finish::Length)
        };
        if finish.is_some() {
            text += &self.text.finish();
        }
        if !text.is_empty() || !logprobs.is_empty() {
            say(Answer::Text { text, logprobs });
        }
        finish.map(|finish| say(self.done(finish))).is_some()
    }

    fn done(&self, finish: Finish) -> Answer {
        let usage = TokenUsage {
            prompt: self.prompt as u32,
            cached: self.cached.unwrap_or(0) as u32,
            completion: (self.tokens.len() - self.prompt) as u32,
        };
        Answer::Done { finish, usage }
    }
}
