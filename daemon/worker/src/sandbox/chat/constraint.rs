//! Restricts each token to those that the answer's grammar and reasoning budget allow.

use std::collections::VecDeque;
use std::sync::Arc;

use berth_ggml::{Token, Vocab};
use berth_grammar::{Grammar, Mask};

use super::answer_format::AnswerFormat;

const BAD_CALL: &str =
    "the model began a tool call in a way that its template's format does not allow";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    /// What has been written may yet become the start of reasoning.
    Opening,
    Reasoning,
    Answering,
    /// So many tokens ago the answer spelt the start of reasoning. Only the parser knows if it is one.
    Reopened(u32),
}

#[derive(Clone)]
pub struct Constraint<'m> {
    format: Arc<AnswerFormat>,
    grammar: Option<Grammar<'m>>,
    section: Section,
    /// Since the section began. Of the answer, only its end.
    written: Vec<u8>,
    reasoning_tokens: u32,
    /// The end of reasoning that has run out of its budget.
    forced: VecDeque<Token>,
}

impl<'m> Constraint<'m> {
    pub fn new(format: Arc<AnswerFormat>, grammar: Option<Grammar<'m>>) -> Self {
        let mut constraint = Self {
            grammar,
            section: Section::Opening,
            written: Vec::new(),
            reasoning_tokens: 0,
            forced: VecDeque::new(),
            format: format.clone(),
        };
        let (opening, start) = (&format.syntax.opening, &format.syntax.reasoning_start);
        if start.is_empty() {
            constraint.section = Section::Answering;
        } else if let Some(at) = opening.find(start) {
            // The template has begun the reasoning itself, and perhaps ended it.
            constraint.follow(&opening.as_bytes()[at..]);
        }
        constraint
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens
    }

    /// The next token of the tag that ends reasoning, once its budget is spent.
    pub fn forced(&mut self) -> Option<Token> {
        if self.forced.is_empty() && self.is_out_of_budget() {
            self.forced.extend(&self.format.end_of_reasoning);
        }
        self.forced.pop_front()
    }

    /// `None` allows every token.
    pub fn allowed(&mut self) -> Result<Option<Mask>, String> {
        let mut mask = self.grammar().map(Grammar::allowed).transpose()?.flatten();
        mask.iter_mut()
            .for_each(|mask| mask.remove(&self.format.hidden_tokens));
        Ok(mask)
    }

    /// A model that has to be steered is steered to its call, and not into reasoning. These are the
    /// allowed tokens that would lead there, if there are others.
    pub fn towards_reasoning(&self, allowed: &Mask, vocab: Vocab) -> Vec<Token> {
        if !self.format.requires_call || self.section != Section::Opening {
            return Vec::new();
        }
        let start = self.format.syntax.reasoning_start.as_bytes();
        let (leading, others): (Vec<_>, Vec<_>) =
            allowed.tokens().map(|it| it as Token).partition(|&token| {
                let written = [&self.written[..], &self.format.token_bytes(token, vocab)].concat();
                let text = written.trim_ascii_start();
                !text.is_empty() && (start.starts_with(text) || text.starts_with(start))
            });
        if others.is_empty() { others } else { leading }
    }

    /// Moves on by a token, which adds `bytes` to the answer.
    pub fn accept(&mut self, bytes: &[u8]) -> Result<(), &'static str> {
        let was_bound = self.grammar().is_some();
        self.reasoning_tokens += u32::from(self.section == Section::Reasoning);
        // The end of reasoning can be the trigger of a call, or a part of it.
        let from_end = self.follow(bytes).unwrap_or_default();
        let unseen = if was_bound { bytes } else { &from_end };
        self.grammar
            .iter_mut()
            .all(|grammar| grammar.accept(unseen))
            .then_some(())
            .ok_or(BAD_CALL)
    }

    /// The parser has found a call.
    pub fn confirm_call(&mut self) -> Result<(), &'static str> {
        self.grammar
            .iter_mut()
            .all(Grammar::confirm_call)
            .then_some(())
            .ok_or(BAD_CALL)
    }

    /// The parser has found reasoning.
    pub fn confirm_reasoning(&mut self) {
        if let Section::Reopened(tokens) = self.section {
            self.reasoning_tokens += tokens;
            self.section = Section::Reasoning;
        }
    }

    /// A call that is only mentioned while reasoning must not trigger the grammar.
    fn grammar(&mut self) -> Option<&mut Grammar<'m>> {
        let rests = !self.format.syntax.binds_whole_answer() && self.section == Section::Reasoning;
        self.grammar.as_mut().filter(|_| !rests)
    }

    fn is_out_of_budget(&self) -> bool {
        let ends_whole = || {
            self.written
                .utf8_chunks()
                .last()
                .is_none_or(|end| end.invalid().is_empty())
        };
        let is_spent = |budget| self.reasoning_tokens >= budget;
        self.section == Section::Reasoning
            && self.format.reasoning_budget.is_some_and(is_spent)
            && ends_whole()
    }

    /// If these bytes end the reasoning, returns what has been written from its closing tag on.
    fn follow(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let syntax = &self.format.syntax;
        self.written.extend(bytes);
        if let Section::Reopened(tokens) = &mut self.section {
            *tokens += 1;
        }
        if self.section == Section::Answering {
            let start = syntax.reasoning_start.as_bytes();
            if !start.is_empty() && self.written.windows(start.len()).any(|it| it == start) {
                self.section = Section::Reopened(0);
            }
            self.written
                .drain(..self.written.len().saturating_sub(start.len()));
            return None;
        }
        if self.section == Section::Opening {
            let (text, start) = (
                self.written.trim_ascii_start(),
                syntax.reasoning_start.as_bytes(),
            );
            let Some(rest) = text.strip_prefix(start) else {
                if !start.starts_with(text) {
                    self.section = Section::Answering;
                }
                return None;
            };
            (self.section, self.written) = (Section::Reasoning, rest.to_vec());
        }
        let ends = syntax.reasoning_ends.iter().filter(|end| !end.is_empty());
        let found = ends.filter_map(|end| {
            let from = self.written.len().saturating_sub(bytes.len() + end.len());
            let at = self.written[from..]
                .windows(end.len())
                .position(|it| it == end.as_bytes())?;
            Some(from + at)
        });
        let at = found.min()?;
        self.forced.clear();
        self.section = Section::Answering;
        Some(std::mem::take(&mut self.written).split_off(at))
    }
}
