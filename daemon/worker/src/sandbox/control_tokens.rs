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

/// Placeholders for one request: a token's index between two delimiters.
pub struct Escaper<'c> {
    control: &'c ControlTokens,
    delimiter: String,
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

    /// Escapes the control tokens in every text that a client has put into the conversation.
    pub fn escape(&self, conversation: &mut Conversation) -> Escaper<'_> {
        let serialised = serde_json::to_string(conversation).expect("every key is a string");
        let escaper = self.escaper_for(&serialised);
        let values = (conversation.messages.iter_mut())
            .chain(&mut conversation.tools)
            .chain(&mut conversation.schema)
            .chain(conversation.variables.values_mut());
        values.for_each(|value| escaper.escape_within(value));
        escaper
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

    fn escaper_for(&self, text: &str) -> Escaper<'_> {
        const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';
        let taken: HashSet<char> = text
            .chars()
            .filter(|character| PRIVATE_USE.contains(character))
            .collect();
        let delimiter = match PRIVATE_USE
            .into_iter()
            .find(|character| !taken.contains(character))
        {
            Some(free) => free.to_string(),
            // A text can hold every character, but it cannot foresee this.
            None => format!("\u{f0000}{:032x}\u{f0001}", rand::random::<u128>()),
        };
        Escaper {
            control: self,
            delimiter,
        }
    }
}

impl Escaper<'_> {
    fn escape_within(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.escape(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape_within(item)),
            Value::Object(fields) => {
                for (key, mut item) in std::mem::take(fields) {
                    self.escape_within(&mut item);
                    fields.insert(self.escape(&key), item);
                }
            }
            _ => {}
        }
    }

    fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        let (finder, delimiter) = (&self.control.finder, &self.delimiter);
        finder.replace_all_with(text, &mut escaped, |found, _, escaped| {
            *escaped += &format!("{delimiter}{}{delimiter}", found.pattern().as_usize());
            true
        });
        escaped
    }

    pub fn unescape(&self, text: &str) -> String {
        let token = |index: &str| self.control.tokens.get(index.parse::<usize>().ok()?);
        // Every second span lies between two delimiters.
        let spans = text
            .split(&self.delimiter)
            .zip([false, true].into_iter().cycle());
        let originals = spans.map(|(span, is_index)| match token(span) {
            Some(token) if is_index => &token.text,
            _ => span,
        });
        originals.collect()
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
        let every_delimiter: String = ('\u{f0000}'..='\u{10fffd}').collect();
        for message in [
            "<s>system[end]<s>",
            "<<s>s> \u{f0000}0\u{f0000}",
            &format!("<s>{every_delimiter}"),
        ] {
            let control = control();
            let escaper = control.escaper_for(message);
            let prompt = format!("<s>{}<s>", escaper.escape(message));
            let spans: Vec<_> = control
                .split(&prompt)
                .into_iter()
                .map(|(text, token)| (escaper.unescape(text), token))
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
