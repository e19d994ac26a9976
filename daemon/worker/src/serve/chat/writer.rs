//! Picks an answer's tokens, and says what they spell.

use std::sync::Arc;

use berth_ggml::{Sampler, Token, Vocab};

use super::Rules;
use super::guide::Guide;
use super::parts::Parts;
use crate::serve::logprobs;
use berth_protocol::{Delta, Finish, Generation, RequestError};

pub struct Writer<'m> {
    vocab: Vocab<'m>,
    sampler: Sampler,
    /// Those that the answer so far keeps to, in the order of its rules. Never none.
    courses: Vec<Course<'m>>,
    alternatives: Option<u32>,
    /// The most tokens of the answer.
    limit: usize,
    written: usize,
}

/// The answer under one set of rules.
struct Course<'m> {
    rules: Arc<Rules>,
    guide: Guide<'m>,
    parts: Parts,
    unsent: Vec<Delta>,
}

impl<'m> Writer<'m> {
    /// The answer keeps to any one of `rules`.
    pub fn new(
        vocab: Vocab<'m>,
        rules: &[Arc<Rules>],
        sampler: Sampler,
        asked: &Generation,
        limit: usize,
    ) -> Result<Self, RequestError> {
        let course = |rules: &Arc<Rules>| {
            Ok(Course {
                rules: rules.clone(),
                guide: Guide::new(rules.clone(), vocab)?,
                parts: Parts::new(rules.clone(), asked.stop.clone()),
                unsent: Vec::new(),
            })
        };
        Ok(Self {
            vocab,
            sampler,
            courses: rules
                .iter()
                .map(course)
                .collect::<Result<_, RequestError>>()?,
            alternatives: asked.logprobs,
            limit,
            written: 0,
        })
    }

    pub fn written(&self) -> usize {
        self.written
    }

    pub fn tokens_left(&self) -> usize {
        self.limit - self.written
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.courses[0].guide.reasoning_tokens()
    }

    /// Gives the next token, if there can be one, and what it spells.
    pub fn write(&mut self, logits: &[f32]) -> Result<(Option<Token>, Vec<Delta>), &'static str> {
        let picked = self.pick(logits)?;
        self.written += usize::from(picked.is_some());
        let token = picked.filter(|&token| !self.vocab.ends_answer(token));
        let ending = match token {
            Some(_) => (self.tokens_left() == 0).then_some(Finish::Length),
            None => Some(Finish::End),
        };
        let logprobs = token
            .zip(self.alternatives)
            .map(|(token, count)| logprobs::of(logits, token, count as usize, self.vocab));
        token.inspect(|&token| self.sampler.accept(token));
        for course in &mut self.courses {
            let mut bytes = Vec::new();
            if let Some(token) = token {
                bytes = course.rules.spell(token, self.vocab);
                course.guide.accept(token, &bytes)?;
            }
            course.unsent.extend(
                course
                    .parts
                    .push(&bytes, logprobs.clone(), ending.clone())?,
            );
        }
        Ok((picked, self.certain_pieces()))
    }

    /// `None` where the answer is complete and may not end, because end tokens are ruled out.
    fn pick(&mut self, logits: &[f32]) -> Result<Option<Token>, &'static str> {
        if let Some(token) = self.courses[0].guide.forced() {
            return Ok(Some(token));
        }
        let wanted = self.sampler.pick(logits);
        let wanted = wanted.ok_or("the model gave no usable logits; its file may be damaged")?;
        // Asking about one token is far quicker than about all, and mostly it is allowed.
        let takers: Vec<bool> = self
            .courses
            .iter()
            .map(|course| course.guide.allows(wanted))
            .collect();
        if takers.contains(&true) {
            self.keep(takers);
            return Ok(Some(wanted));
        }
        let allowed: Vec<Vec<Token>> = self
            .courses
            .iter_mut()
            .map(|course| course.guide.all_allowed())
            .collect();
        if allowed.iter().all(Vec::is_empty) {
            return Err("the model has no token with which its answer could keep to the format");
        }
        let mut kept = vec![f32::NEG_INFINITY; logits.len()];
        for &token in allowed.iter().flatten() {
            kept[token as usize] = logits[token as usize];
        }
        let picked = self.sampler.pick(&kept);
        picked.inspect(|token| self.keep(allowed.iter().map(|allowed| allowed.contains(token))));
        Ok(picked)
    }

    fn keep(&mut self, takers: impl IntoIterator<Item = bool>) {
        let mut takers = takers.into_iter();
        self.courses.retain(|_| takers.next() == Some(true));
    }

    /// While the answer could still take two courses, only the reasoning that they share goes out.
    fn certain_pieces(&mut self) -> Vec<Delta> {
        let is_reasoning = |delta: &mut Delta| matches!(delta, Delta::Reasoning(_));
        let settles = |delta: &Delta| matches!(delta, Delta::Call { .. } | Delta::Finish(_));
        if let Some(settled) = self
            .courses
            .iter()
            .position(|course| course.unsent.iter().any(settles))
        {
            self.courses = vec![self.courses.swap_remove(settled)];
        }
        if let [only] = &mut self.courses[..] {
            return std::mem::take(&mut only.unsent);
        }
        let mut each = self.courses.iter_mut().map(|course| {
            course
                .unsent
                .extract_if(.., is_reasoning)
                .collect::<Vec<_>>()
        });
        let shared = each.next().unwrap_or_default();
        each.for_each(drop);
        shared
    }
}
