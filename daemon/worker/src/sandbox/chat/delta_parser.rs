//! Sorts what a model writes into reasoning, text and tool calls, as it comes.
//!
//! The parser reads the whole answer each time, and whatever it finds beyond what was sent goes
//! out. A whole answer is the sum of the same deltas, so it cannot differ from a streamed one.

use std::sync::Arc;

use berth_ggml::{Parsed, ParsedCall, Parser, Trigger};
use berth_protocol::{Delta, Finish, TokenLogprobs};
use rand::distr::{Alphanumeric, SampleString};

use super::answer_format::AnswerFormat;
use crate::sandbox::text::TextStream;

/// An answer is parsed again once it has grown by this fraction, so that parsing costs the same
/// for each token however long the answer. Up to some thousands of tokens that is after each.
const GROWTH: usize = 2048;

/// Some templates take back only ids of this many letters and digits.
const ID_LENGTH: usize = 9;

const OFF_FORMAT: &str = "the model's answer does not keep to the format of its chat template";

#[derive(Clone)]
pub struct DeltaParser {
    format: Arc<AnswerFormat>,
    /// Makes whole characters, and stops at the template's own stop strings.
    characters: TextStream,
    written: String,
    /// The length of `written` when it was last parsed.
    parsed_at: usize,
    /// What the prompt itself holds of the answer's text.
    prefill: usize,
    sent: Parsed,
    /// Stops at the request's stop strings.
    text: TextStream,
    /// Of the tokens since the last delta.
    logprobs: Vec<TokenLogprobs>,
    deltas: Vec<Delta>,
    finish: Option<Finish>,
}

impl DeltaParser {
    pub fn new(format: Arc<AnswerFormat>, stops: Vec<String>) -> Self {
        let begun = format
            .parser
            .as_ref()
            .and_then(|parser| parser.parse("", true).ok());
        let sent = begun.unwrap_or_default();
        Self {
            characters: TextStream::new(format.syntax.stops.clone()),
            written: String::new(),
            parsed_at: 0,
            prefill: sent.text.len(),
            sent,
            text: TextStream::new(stops),
            logprobs: Vec::new(),
            deltas: Vec::new(),
            finish: None,
            format,
        }
    }

    /// Takes a token's bytes, and why no more will come, if so. After [`Delta::Finish`] the answer
    /// is over, which may be sooner.
    pub fn push(
        &mut self,
        bytes: &[u8],
        logprobs: Option<TokenLogprobs>,
        ending: Option<Finish>,
    ) -> Result<Vec<Delta>, &'static str> {
        self.logprobs.extend(logprobs);
        let (mut new, stop) = self.characters.push(bytes);
        let ending = stop.map(|_| Finish::End).or(ending);
        if ending.is_some() {
            new += &self.characters.finish();
        }
        match &self.format.clone().parser {
            None => self.say(&new),
            Some(parser) => {
                self.written += &new;
                if ending.is_some() {
                    let parsed = self.parse_whole(parser);
                    self.catch_up(parsed, true)?;
                } else if self.written.len() - self.parsed_at > self.written.len() / GROWTH {
                    self.parsed_at = self.written.len();
                    // Text that begins like no reasoning, text or call is sorted out at the end.
                    if let Ok(parsed) = parser.parse(&self.written, true) {
                        self.catch_up(parsed, false)?;
                    }
                }
            }
        }
        if let Some(finish) = self.finish.take().or(ending) {
            self.flush_text();
            self.deltas.push(Delta::Finish(match finish {
                Finish::End if !self.sent.calls.is_empty() => Finish::Calls,
                finish => finish,
            }));
        }
        Ok(std::mem::take(&mut self.deltas))
    }

    /// The parser gives up on text that begins like a call and is none, and waits for ever at
    /// text that begins like a preserved token. Neither is lost.
    fn parse_whole(&self, parser: &Parser) -> Parsed {
        let whole = parser.parse(&self.written, false);
        let gave_up = whole.is_err();
        let parsed = whole.or_else(|_| parser.parse(&self.written, true));
        let mut parsed = parsed.unwrap_or_else(|_| self.sent.clone());
        let syntax = &self.format.syntax;
        if !parsed.calls.is_empty() || syntax.binds_whole_answer() {
            return parsed;
        }
        let after = |text: &'_ str, part: &str| text.find(part).map(|at| at + part.len());
        let answer_at = match parsed.reasoning.is_empty() {
            true => Some(0),
            false => syntax
                .reasoning_ends
                .iter()
                .find_map(|end| after(&self.written, end)),
        };
        let answer = answer_at.map_or("", |at| &self.written[at..]);
        let text = parsed.text.get(self.prefill..).unwrap_or("");
        let rest = after(answer, text).map_or("", |at| &answer[at..]);
        let words = syntax.triggers.iter().filter_map(|trigger| match trigger {
            Trigger::Word(word) => Some(word),
            Trigger::Pattern(_) => None,
        });
        let mut preserved_tokens = syntax
            .preserved_tokens
            .iter()
            .chain(words)
            .map(|token| token.trim());
        if !rest.trim().is_empty()
            && (gave_up || !preserved_tokens.any(|token| rest.contains(token)))
        {
            parsed.text += rest;
        }
        parsed
    }

    /// White space is held back at the end of a text, since a tag that follows would swallow it.
    fn catch_up(&mut self, parsed: Parsed, is_last: bool) -> Result<(), &'static str> {
        let reasoning = beyond(&mut self.sent.reasoning, parsed.reasoning.trim())?;
        if !reasoning.is_empty() {
            self.send(Delta::Reasoning(reasoning));
        }
        let text = match is_last && parsed.calls.is_empty() {
            true => &parsed.text,
            false => parsed.text.trim_end(),
        };
        let text = beyond(&mut self.sent.text, text)?;
        if !text.is_empty() {
            self.say(&text);
        }
        let count = parsed.calls.len();
        for (index, call) in parsed.calls.into_iter().enumerate() {
            // A name may still grow until the arguments begin.
            let is_named = !call.arguments.is_empty() || index + 1 < count || is_last;
            if self.finish.is_some() || call.name.is_empty() || !is_named {
                break;
            }
            self.catch_up_call(index, call)?;
        }
        Ok(())
    }

    fn catch_up_call(&mut self, index: usize, call: ParsedCall) -> Result<(), &'static str> {
        if index == self.sent.calls.len() {
            // Not every template's grammar stops at one.
            if index > 0 && self.format.single_call {
                self.finish = Some(Finish::Calls);
                return Ok(());
            }
            self.flush_text();
            self.sent.calls.push(ParsedCall::default());
            let id = Some(call.id).filter(|id| !id.is_empty());
            self.send(Delta::Call {
                id: id.unwrap_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), ID_LENGTH)),
                name: call.name,
            });
        }
        let arguments = Some(call.arguments.trim_end()).filter(|text| !text.is_empty());
        let more = beyond(
            &mut self.sent.calls[index].arguments,
            arguments.unwrap_or("{}"),
        )?;
        match more.is_empty() {
            true => {}
            false if index + 1 == self.sent.calls.len() => self.send(Delta::Arguments(more)),
            false => return Err(OFF_FORMAT),
        }
        Ok(())
    }

    fn say(&mut self, text: &str) {
        let (text, stop) = self.text.push(text.as_bytes());
        self.finish = stop.map(Finish::Stop);
        self.send_text(text);
    }

    fn flush_text(&mut self) {
        let held = self.text.finish();
        if !held.is_empty() || self.format.parser.is_none() {
            self.send_text(held);
        }
    }

    fn send_text(&mut self, text: String) {
        let logprobs = std::mem::take(&mut self.logprobs);
        if !text.is_empty() || !logprobs.is_empty() {
            self.deltas.push(Delta::Text { text, logprobs });
        }
    }

    /// Log-probabilities are given only for text.
    fn send(&mut self, delta: Delta) {
        self.logprobs.clear();
        self.deltas.push(delta);
    }
}

/// What `found` holds beyond `sent`, which then includes it.
fn beyond(sent: &mut String, found: &str) -> Result<String, &'static str> {
    match found.strip_prefix(sent.as_str()) {
        Some(more) => {
            sent.push_str(more);
            Ok(more.into())
        }
        None if sent.starts_with(found) => Ok(String::new()),
        None => Err(OFF_FORMAT),
    }
}
