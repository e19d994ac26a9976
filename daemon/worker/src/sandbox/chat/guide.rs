//! Follows one answer: turns its tokens into deltas, and says which token may come next.

use std::sync::Arc;

use berth_ggml::Vocab;
use berth_grammar::{Grammar, Mask};
use berth_protocol::{Delta, RequestError};

use super::answer_format::AnswerFormat;
use super::constraint::Constraint;
use super::delta_parser::DeltaParser;
use crate::wire::{Next, Report, Sampled};

/// A format that an answer may keep to. Tools and a schema have one each.
#[derive(Default)]
pub struct Branch<'m> {
    pub format: AnswerFormat,
    pub grammar: Option<Grammar<'m>>,
}

#[derive(Clone)]
pub struct Guide<'m> {
    vocab: Vocab<'m>,
    /// One for each branch that the answer so far keeps to. Never none.
    readings: Vec<Reading<'m>>,
}

/// The answer under one format.
#[derive(Clone)]
struct Reading<'m> {
    format: Arc<AnswerFormat>,
    constraint: Constraint<'m>,
    parser: DeltaParser,
    /// For the next token.
    allowed: Option<Mask>,
    unsent: Vec<Delta>,
}

impl<'m> Guide<'m> {
    pub fn new(vocab: Vocab<'m>, branches: Vec<Branch<'m>>, stops: &[String]) -> Self {
        let reading = |Branch { format, grammar }| {
            let format = Arc::new(format);
            Reading {
                constraint: Constraint::new(format.clone(), grammar),
                parser: DeltaParser::new(format.clone(), stops.to_vec()),
                format,
                allowed: None,
                unsent: Vec::new(),
            }
        };
        Self {
            vocab,
            readings: branches.into_iter().map(reading).collect(),
        }
    }

    /// Call it once for each token.
    pub fn next(&mut self) -> Result<Next, String> {
        let forced = self.readings[0].constraint.forced();
        for reading in &mut self.readings {
            reading.allowed = match forced {
                Some(_) => None,
                None => reading.constraint.allowed()?,
            };
        }
        let masks: Option<Vec<Mask>> = self.readings.iter().map(|it| it.allowed.clone()).collect();
        let mask = masks.into_iter().flatten().reduce(|mut all, more| {
            all.add(&more);
            all
        });
        let unprompted = match (&mask, &self.readings[..]) {
            (Some(mask), _) if mask.is_empty() => {
                return Err(
                    "the model has no token with which its answer could keep to the format".into(),
                );
            }
            (Some(mask), [only]) => only.constraint.towards_reasoning(mask, self.vocab),
            _ => Vec::new(),
        };
        Ok(Next {
            forced,
            mask,
            unprompted,
        })
    }

    pub fn report(&mut self, sampled: Sampled) -> Report {
        let (choice, tokens) = (sampled.choice, sampled.count);
        let deltas = match self.accept(sampled) {
            Ok(deltas) => deltas,
            Err(cause) => return Report::Failed(RequestError::Failed(cause.into())),
        };
        if deltas.last().is_some_and(Delta::is_last) {
            let reasoning = self.readings[0].constraint.reasoning_tokens();
            return Report::Ended {
                choice,
                deltas,
                tokens,
                reasoning,
            };
        }
        match self.next() {
            Ok(next) => Report::Next {
                choice,
                deltas,
                next,
            },
            Err(cause) => Report::Failed(RequestError::Invalid(cause)),
        }
    }

    fn accept(
        &mut self,
        Sampled {
            token,
            logprobs,
            finish,
            ..
        }: Sampled,
    ) -> Result<Vec<Delta>, &'static str> {
        if let Some(token) = token {
            self.readings.retain(|it| {
                it.allowed
                    .as_ref()
                    .is_none_or(|mask| mask.has(token as usize))
            });
        }
        for reading in &mut self.readings {
            let mut bytes = Vec::new();
            if let Some(token) = token {
                bytes = reading.format.token_bytes(token, self.vocab);
                reading.constraint.accept(&bytes)?;
            }
            let deltas = reading
                .parser
                .push(&bytes, logprobs.clone(), finish.clone())?;
            if deltas
                .iter()
                .any(|delta| matches!(delta, Delta::Call { .. }))
            {
                reading.constraint.confirm_call()?;
            }
            if let Some(Delta::Reasoning(_)) = deltas.last() {
                reading.constraint.confirm_reasoning();
            }
            reading.unsent.extend(deltas);
        }
        Ok(self.certain_deltas())
    }

    /// While the answer still fits two branches, only the reasoning that they share goes out.
    fn certain_deltas(&mut self) -> Vec<Delta> {
        let is_reasoning = |delta: &mut Delta| matches!(delta, Delta::Reasoning(_));
        let settles = |delta: &Delta| matches!(delta, Delta::Call { .. } | Delta::Finish(_));
        if let Some(settled) = self
            .readings
            .iter()
            .position(|it| it.unsent.iter().any(settles))
        {
            self.readings = vec![self.readings.swap_remove(settled)];
        }
        if let [only] = &mut self.readings[..] {
            return std::mem::take(&mut only.unsent);
        }
        let readings = self.readings.iter_mut();
        let mut each = readings.map(|it| Vec::from_iter(it.unsent.extract_if(.., is_reasoning)));
        let shared = each.next().unwrap_or_default();
        each.for_each(drop);
        shared
    }
}
