//! Samples an answer's tokens, and turns them into deltas.

use std::sync::Arc;

use berth_ggml::{Sampler, Token, Vocab};
use berth_protocol::{Delta, Finish, Generation, RequestError};

use super::AnswerFormat;
use super::constraint::Constraint;
use super::delta_parser::DeltaParser;
use crate::serve::logprobs;

pub struct Generator<'m> {
    vocab: Vocab<'m>,
    sampler: Sampler,
    /// Those that the answer so far keeps to, in the order of their formats. Never none.
    branches: Vec<Branch<'m>>,
    alternatives: Option<u32>,
    /// The most tokens of the answer.
    limit: usize,
    written: usize,
}

/// The answer under one format. Tools and a schema have one each, until the output fits only one.
struct Branch<'m> {
    format: Arc<AnswerFormat>,
    constraint: Constraint<'m>,
    parser: DeltaParser,
    unsent: Vec<Delta>,
}

impl<'m> Generator<'m> {
    /// The answer keeps to any one of `formats`.
    pub fn new(
        vocab: Vocab<'m>,
        formats: &[Arc<AnswerFormat>],
        sampler: Sampler,
        asked: &Generation,
        limit: usize,
    ) -> Result<Self, RequestError> {
        let branch = |format: &Arc<AnswerFormat>| {
            Ok(Branch {
                format: format.clone(),
                constraint: Constraint::new(format.clone(), vocab)?,
                parser: DeltaParser::new(format.clone(), asked.stop.clone()),
                unsent: Vec::new(),
            })
        };
        Ok(Self {
            vocab,
            sampler,
            branches: formats
                .iter()
                .map(branch)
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
        self.branches[0].constraint.reasoning_tokens()
    }

    /// Gives the next token, if there can be one, and its deltas.
    pub fn next_token(
        &mut self,
        logits: &[f32],
    ) -> Result<(Option<Token>, Vec<Delta>), &'static str> {
        let picked = self.pick(logits)?;
        self.written += usize::from(picked.is_some());
        let token = picked.filter(|&token| !self.vocab.ends_answer(token));
        let finish = match token {
            Some(_) => (self.tokens_left() == 0).then_some(Finish::Length),
            None => Some(Finish::End),
        };
        let logprobs = token
            .zip(self.alternatives)
            .map(|(token, count)| logprobs::of(logits, token, count as usize, self.vocab));
        token.inspect(|&token| self.sampler.accept(token));
        for branch in &mut self.branches {
            let mut bytes = Vec::new();
            if let Some(token) = token {
                bytes = branch.format.token_bytes(token, self.vocab);
                branch.constraint.accept(token, &bytes)?;
            }
            let deltas = branch.parser.push(&bytes, logprobs.clone(), finish.clone());
            branch.unsent.extend(deltas?);
        }
        Ok((picked, self.certain_deltas()))
    }

    /// `None` where the answer is complete and may not end, because end tokens are ruled out.
    fn pick(&mut self, logits: &[f32]) -> Result<Option<Token>, &'static str> {
        if let Some(token) = self.branches[0].constraint.forced() {
            return Ok(Some(token));
        }
        let wanted = self.sampler.pick(logits);
        let wanted = wanted.ok_or("the model gave no usable logits; its file may be damaged")?;
        // Asking about one token is far quicker than about all, and mostly it is allowed.
        let allows: Vec<bool> = self
            .branches
            .iter()
            .map(|branch| branch.constraint.allows(wanted))
            .collect();
        if allows.contains(&true) {
            self.keep(allows);
            return Ok(Some(wanted));
        }
        let allowed: Vec<Vec<Token>> = self
            .branches
            .iter_mut()
            .map(|branch| branch.constraint.all_allowed())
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

    fn keep(&mut self, allows: impl IntoIterator<Item = bool>) {
        let mut allows = allows.into_iter();
        self.branches.retain(|_| allows.next() == Some(true));
    }

    /// While the answer still fits two branches, only the reasoning that they share goes out.
    fn certain_deltas(&mut self) -> Vec<Delta> {
        let is_reasoning = |delta: &mut Delta| matches!(delta, Delta::Reasoning(_));
        let settles = |delta: &Delta| matches!(delta, Delta::Call { .. } | Delta::Finish(_));
        if let Some(settled) = self
            .branches
            .iter()
            .position(|branch| branch.unsent.iter().any(settles))
        {
            self.branches = vec![self.branches.swap_remove(settled)];
        }
        if let [only] = &mut self.branches[..] {
            return std::mem::take(&mut only.unsent);
        }
        let mut each = self.branches.iter_mut().map(|branch| {
            branch
                .unsent
                .extract_if(.., is_reasoning)
                .collect::<Vec<_>>()
        });
        let shared = each.next().unwrap_or_default();
        each.for_each(drop);
        shared
    }
}
