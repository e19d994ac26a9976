//! The syntax and the limits that all answers to one conversation keep to.

use std::collections::HashSet;

use berth_ggml::{ChatFormat, Parser, Token, Vocab};
use berth_grammar::Mask;
use berth_protocol::{Chat, RequestError};

use super::conversation::has_single_call;
use crate::error::invalid;
use crate::sandbox::control_tokens::ControlTokens;

#[derive(Default)]
pub struct AnswerFormat {
    pub(super) syntax: ChatFormat,
    /// `None` where an answer is only ever text.
    pub(super) parser: Option<Parser>,
    /// The control tokens that the parser needs to see, such as the tags of a tool call.
    pub(super) preserved_tokens: HashSet<Token>,
    /// The other control tokens. A grammar would match their text, but they add none to an answer.
    pub(super) hidden_tokens: Mask,
    pub(super) requires_call: bool,
    pub(super) single_call: bool,
    pub(super) reasoning_budget: Option<u32>,
    pub(super) end_of_reasoning: Vec<Token>,
}

impl AnswerFormat {
    pub(super) fn new(
        syntax: ChatFormat,
        chat: &Chat,
        vocab: Vocab,
        control: &ControlTokens,
    ) -> Result<Self, RequestError> {
        let reasoning = syntax
            .reasoning_ends
            .iter()
            .chain([&syntax.reasoning_start]);
        let tags = syntax
            .preserved_tokens
            .iter()
            .chain(&syntax.stops)
            .chain(reasoning);
        let tags: Vec<_> = tags.filter(|tag| !tag.is_empty()).collect();
        let (mut preserved_tokens, mut hidden_tokens) = (HashSet::new(), Mask::none(vocab.size()));
        for control in control.all() {
            match tags.iter().any(|tag| tag.contains(&control.text)) {
                _ if vocab.ends_answer(control.token) => {}
                true => _ = preserved_tokens.insert(control.token),
                false => hidden_tokens.insert(control.token as usize),
            }
        }
        let needs_parser = !tags.is_empty() || !chat.tools.is_empty() || chat.schema.is_some();
        let end_of_reasoning = syntax.reasoning_ends.first().map_or("", String::as_str);
        Ok(Self {
            parser: needs_parser
                .then(|| Parser::new(&syntax))
                .transpose()
                .map_err(invalid)?,
            preserved_tokens,
            hidden_tokens,
            requires_call: false,
            single_call: has_single_call(chat),
            reasoning_budget: chat.reasoning.budget,
            end_of_reasoning: control.tokenize(vocab, end_of_reasoning, str::to_owned)?,
            syntax,
        })
    }

    /// What a token adds to the answer.
    pub(super) fn token_bytes(&self, token: Token, vocab: Vocab) -> Vec<u8> {
        vocab.bytes(token, self.preserved_tokens.contains(&token))
    }
}
