//! Restricts each token to those that the answer's grammar and reasoning budget allow.

use std::collections::VecDeque;
use std::sync::Arc;

use berth_ggml::{Grammar, Token, Vocab};
use berth_protocol::RequestError;

use super::AnswerFormat;

/// The bytes of white space that may come before a required call.
const LEEWAY: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    /// What has been written may yet become the start of reasoning.
    Opening,
    Reasoning,
    Answering,
}

/// What may begin while a call is owed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Call,
    CallOrReasoning,
    Any,
}

pub struct Constraint<'m> {
    vocab: Vocab<'m>,
    format: Arc<AnswerFormat>,
    grammar: Option<Grammar<'m>>,
    section: Section,
    /// Since the section began, for as long as it is of interest.
    written: Vec<u8>,
    /// Each token of the reasoning, with where it ends in `written`.
    reasoning_tokens: Vec<(Token, usize)>,
    /// The end of reasoning that has run out of its budget.
    forced: VecDeque<Token>,
    /// A call is required, and has not begun.
    owes_call: bool,
}

impl<'m> Constraint<'m> {
    pub fn new(format: Arc<AnswerFormat>, vocab: Vocab<'m>) -> Result<Self, RequestError> {
        let mut constraint = Self {
            vocab,
            grammar: format.grammar(vocab)?,
            section: Section::Opening,
            written: Vec::new(),
            reasoning_tokens: Vec::new(),
            forced: VecDeque::new(),
            owes_call: !format.call_openings.is_empty(),
            format: format.clone(),
        };
        let (opening, start) = (&format.syntax.opening, &format.syntax.reasoning_start);
        if start.is_empty() {
            constraint.section = Section::Answering;
        } else if let Some(at) = opening.find(start) {
            // The template has begun the reasoning itself, and perhaps ended it.
            constraint.follow(&opening.as_bytes()[at..]);
        }
        Ok(constraint)
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens.len() as u32
    }

    /// The next token of the tag that ends reasoning, once its budget is spent.
    pub fn forced(&mut self) -> Option<Token> {
        if self.forced.is_empty() && self.is_out_of_budget() {
            self.forced.extend(&self.format.end_of_reasoning);
        }
        self.forced.pop_front()
    }

    /// Whether the model may have a token of its own choice.
    pub fn allows(&self, token: Token) -> bool {
        !self
            .allowed(token..token + 1, Next::CallOrReasoning)
            .is_empty()
    }

    /// A model that has to be steered is steered to its call, unless its format wants something
    /// else first.
    pub fn all_allowed(&mut self) -> Vec<Token> {
        let mut allowed = [Next::Call, Next::CallOrReasoning, Next::Any]
            .into_iter()
            .map(|next| {
                self.owes_call &= next != Next::Any;
                self.allowed(0..self.vocab.size() as Token, next)
            });
        allowed
            .find(|allowed| !allowed.is_empty())
            .unwrap_or_default()
    }

    /// Moves on by a token, which adds `bytes` to the answer.
    pub fn accept(&mut self, token: Token, bytes: &[u8]) -> Result<(), &'static str> {
        let (was_reasoning, was_bound) =
            (self.section == Section::Reasoning, self.grammar().is_some());
        if was_reasoning {
            self.reasoning_tokens
                .push((token, self.written.len() + bytes.len()));
        }
        let unseen: Vec<Token> = match self.follow(bytes) {
            _ if was_bound => vec![token],
            // The end of reasoning can be the trigger of a call, or a part of it.
            Some(end_starts_at) => (self.reasoning_tokens.iter())
                .filter_map(|&(token, ends_at)| (ends_at > end_starts_at).then_some(token))
                .collect(),
            None => Vec::new(),
        };
        let mut grammar = self.grammar.iter_mut();
        if grammar.all(|grammar| unseen.iter().all(|&token| grammar.accept(token))) {
            Ok(())
        } else {
            Err("the model began a tool call in a way that its template's format does not allow")
        }
    }

    /// A call that is only mentioned while reasoning must not trigger the grammar.
    fn grammar(&self) -> Option<&Grammar<'m>> {
        let rests = self.format.syntax.lazy && self.section == Section::Reasoning;
        self.grammar.as_ref().filter(|_| !rests)
    }

    fn allowed(&self, tokens: std::ops::Range<Token>, next: Next) -> Vec<Token> {
        let Some(grammar) = self.grammar() else {
            return tokens.collect();
        };
        let must_open = self.owes_call && self.section != Section::Reasoning;
        grammar.allowed(tokens.filter(|token| {
            !self.format.hidden_tokens.contains(token) && (!must_open || self.begins(next, *token))
        }))
    }

    fn begins(&self, next: Next, token: Token) -> bool {
        let written = [
            &self.written[..],
            &self.format.token_bytes(token, self.vocab),
        ]
        .concat();
        let text = written.trim_ascii_start();
        let may_reason = next == Next::CallOrReasoning && self.section == Section::Opening;
        let reasoning = may_reason.then_some(&self.format.syntax.reasoning_start);
        let mut openings = self
            .format
            .call_openings
            .iter()
            .chain(reasoning)
            .map(String::as_bytes);
        written.len() - text.len() <= LEEWAY
            && openings.any(|opening| opening.starts_with(text) || text.starts_with(opening))
    }

    fn is_out_of_budget(&self) -> bool {
        let ends_whole = || {
            self.written
                .utf8_chunks()
                .last()
                .is_none_or(|end| end.invalid().is_empty())
        };
        let is_spent = |budget| self.reasoning_tokens() >= budget;
        self.section == Section::Reasoning
            && self.format.reasoning_budget.is_some_and(is_spent)
            && ends_whole()
    }

    /// If these bytes end the reasoning, returns where in it the closing tag starts.
    fn follow(&mut self, bytes: &[u8]) -> Option<usize> {
        if self.section == Section::Answering && !self.owes_call {
            return None;
        }
        let (format, mut closed_at) = (&self.format, None);
        self.written.extend(bytes);
        if self.section == Section::Opening {
            let (text, start) = (
                self.written.trim_ascii_start(),
                format.syntax.reasoning_start.as_bytes(),
            );
            if let Some(rest) = text.strip_prefix(start) {
                (self.section, self.written) = (Section::Reasoning, rest.to_vec());
            } else if !start.starts_with(text) {
                self.section = Section::Answering;
            }
        }
        if self.section == Section::Reasoning {
            let ends = format
                .syntax
                .reasoning_ends
                .iter()
                .filter(|end| !end.is_empty());
            let found = ends.filter_map(|end| {
                let from = self.written.len().saturating_sub(bytes.len() + end.len());
                let at = self.written[from..]
                    .windows(end.len())
                    .position(|it| it == end.as_bytes())?;
                Some((from + at, end))
            });
            let (at, end) = found.min()?;
            let opens_call = format.call_openings.contains(end);
            self.written
                .drain(..if opens_call { at } else { at + end.len() });
            self.forced.clear();
            (self.section, closed_at) = (Section::Answering, Some(at));
        }
        let text = self.written.trim_ascii_start();
        self.owes_call &= !format
            .call_openings
            .iter()
            .any(|opening| text.starts_with(opening.as_bytes()));
        closed_at
    }
}
