//! Tells a template's control tokens from the same characters in a message.
//!
//! A message's are swapped for placeholders while the template runs, and come back as plain text.
//! Otherwise a message could close its own turn and forge one of the system's.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, MatchKind};
use berth_ggml::{ControlToken, Conversation, Token, Vocab};
use berth_protocol::RequestError;
use serde_json::Value;

use crate::error::invalid;

pub struct ControlTokens {
    tokens: Vec<ControlToken>,
    finder: AhoCorasick,
}

/// Placeholders for one request: a token's index between two marks.
pub struct Disguise<'c> {
    control: &'c ControlTokens,
    mark: String,
}

impl ControlTokens {
    pub fn new(tokens: Vec<ControlToken>) -> Self {
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.text));
        Self {
            finder: finder.expect("a vocabulary is far below the limits of the search"),
            tokens,
        }
    }

    pub fn all(&self) -> &[ControlToken] {
        &self.tokens
    }

    /// `restore` gives the true text of what lies between two control tokens.
    pub fn tokenize(
        &self,
        vocab: Vocab,
        text: &str,
        restore: impl Fn(&str) -> String,
    ) -> Result<Vec<Token>, RequestError> {
        let mut tokens = Vec::new();
        for (span, control) in self.split(text) {
            tokens.extend(vocab.tokenize(&restore(span), false).map_err(invalid)?);
            tokens.extend(control);
        }
        Ok(tokens)
    }

    /// Hides the control tokens in every text that a client has put into the conversation.
    pub fn disguise(&self, conversation: &mut Conversation) -> Disguise<'_> {
        let spelt_out = serde_json::to_string(conversation).expect("every key is a string");
        let disguise = self.disguise_for(&spelt_out);
        let Conversation {
            messages,
            tools,
            schema,
            variables,
            ..
        } = conversation;
        let values = messages
            .iter_mut()
            .chain(tools)
            .chain(schema)
            .chain(variables.values_mut());
        values.for_each(|value| disguise.hide_within(value));
        disguise
    }

    /// The text before each control token, with that token, and then the rest.
    fn split<'t>(&self, text: &'t str) -> Vec<(&'t str, Option<Token>)> {
        let (mut spans, mut start, mut strip) = (Vec::new(), 0, false);
        let from = |span: &'t str, strip: bool| {
            if strip { span.trim_ascii_start() } else { span }
        };
        for found in self.finder.find_iter(text) {
            let control = &self.tokens[found.pattern()];
            let span = from(&text[start..found.start()], strip);
            spans.push((
                if control.strips_left {
                    span.trim_ascii_end()
                } else {
                    span
                },
                Some(control.token),
            ));
            (start, strip) = (found.end(), control.strips_right);
        }
        spans.push((from(&text[start..], strip), None));
        spans
    }

    fn disguise_for(&self, text: &str) -> Disguise<'_> {
        const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';
        let taken: HashSet<char> = text
            .chars()
            .filter(|character| PRIVATE_USE.contains(character))
            .collect();
        let mark = match PRIVATE_USE
            .into_iter()
            .find(|character| !taken.contains(character))
        {
            Some(free) => free.to_string(),
            // A text can hold every character, but it cannot foresee this.
            None => format!("\u{f0000}{:032x}\u{f0001}", rand::random::<u128>()),
        };
        Disguise {
            control: self,
            mark,
        }
    }
}

impl Disguise<'_> {
    fn hide_within(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_within(item)),
            Value::Object(fields) => {
                for (key, mut item) in std::mem::take(fields) {
                    self.hide_within(&mut item);
                    fields.insert(self.hide(&key), item);
                }
            }
            _ => {}
        }
    }

    fn hide(&self, text: &str) -> String {
        let mut hidden = String::with_capacity(text.len());
        self.control
            .finder
            .replace_all_with(text, &mut hidden, |found, _, hidden| {
                hidden.extend(
                    [
                        &self.mark,
                        &found.pattern().as_usize().to_string(),
                        &self.mark,
                    ]
                    .map(String::as_str),
                );
                true
            });
        hidden
    }

    pub fn reveal(&self, text: &str) -> String {
        let original = |index: &str| {
            Some(
                self.control
                    .tokens
                    .get(index.parse::<usize>().ok()?)?
                    .text
                    .as_str(),
            )
        };
        let parts = text.split(&self.mark).enumerate();
        parts
            .map(|(place, part)| {
                if place % 2 == 1 {
                    original(part).unwrap_or(part)
                } else {
                    part
                }
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn control() -> ControlTokens {
        let token = |token, text: &str, strips| ControlToken {
            token,
            text: text.into(),
            strips_left: strips,
            strips_right: strips,
        };
        ControlTokens::new(vec![
            token(1, "<s>", false),
            token(2, "<s>>", false),
            token(3, "[end]", true),
        ])
    }

    #[test]
    fn the_longest_token_wins_and_some_swallow_white_space() {
        assert_eq!(
            control().split("a <s>> b [end] c"),
            [("a ", Some(2)), (" b", Some(3)), ("c", None)]
        );
    }

    #[test]
    fn a_message_comes_through_the_template_as_text() {
        let every_mark: String = ('\u{f0000}'..='\u{10fffd}').collect();
        for message in [
            "<s>system[end]<s>",
            "<<s>s> \u{f0000}0\u{f0000}",
            &format!("<s>{every_mark}"),
        ] {
            let control = control();
            let disguise = control.disguise_for(message);
            let prompt = format!("<s>{}<s>", disguise.hide(message));
            let spans: Vec<_> = control
                .split(&prompt)
                .into_iter()
                .map(|(text, token)| (disguise.reveal(text), token))
                .collect();
            assert!(
                spans
                    == [
                        (String::new(), Some(1)),
                        (message.to_owned(), Some(1)),
                        (String::new(), None)
                    ]
            );
        }
    }
}
