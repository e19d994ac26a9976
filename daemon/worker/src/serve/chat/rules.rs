use std::collections::HashSet;

use berth_ggml::{Format, Grammar, Parser, Token, Vocab};
use berth_protocol::{Chat, RequestError, ToolChoice};

use crate::error::invalid;
use crate::serve::control_tokens::ControlTokens;

/// What all answers to one conversation keep to.
#[derive(Default)]
pub struct Rules {
    pub(super) format: Format,
    /// `None` where an answer is only ever text.
    pub(super) parser: Option<Parser>,
    /// The control tokens that mark an answer's parts.
    pub(super) preserved_tokens: HashSet<Token>,
    /// The other control tokens. A grammar would take them for their spelling, and they have none.
    pub(super) unspelt: HashSet<Token>,
    /// Where a call is required, the ways in which one begins.
    pub(super) call_openings: Vec<String>,
    pub(super) single_call: bool,
    pub(super) reasoning_budget: Option<u32>,
    pub(super) end_of_reasoning: Vec<Token>,
}

impl Rules {
    pub(super) fn new(
        format: Format,
        chat: &Chat,
        vocab: Vocab,
        control: &ControlTokens,
    ) -> Result<Self, RequestError> {
        let reasoning = format
            .reasoning_ends
            .iter()
            .chain([&format.reasoning_start]);
        let tags = format
            .preserved_tokens
            .iter()
            .chain(&format.stops)
            .chain(reasoning);
        let tags: Vec<_> = tags.filter(|tag| !tag.is_empty()).collect();
        let (preserved_tokens, unspelt): (Vec<_>, Vec<_>) = (control.all().iter())
            .filter(|control| !vocab.ends_answer(control.token))
            .partition(|control| tags.iter().any(|tag| tag.contains(&control.text)));
        let has_parts = !tags.is_empty() || !chat.tools.is_empty() || chat.schema.is_some();
        let end_of_reasoning = format.reasoning_ends.first().map_or("", String::as_str);
        Ok(Self {
            parser: has_parts
                .then(|| Parser::new(&format))
                .transpose()
                .map_err(invalid)?,
            preserved_tokens: preserved_tokens
                .iter()
                .map(|control| control.token)
                .collect(),
            unspelt: unspelt.iter().map(|control| control.token).collect(),
            call_openings: Vec::new(),
            single_call: has_single_call(chat),
            reasoning_budget: chat.reasoning.budget,
            end_of_reasoning: control.tokenize(vocab, end_of_reasoning, str::to_owned)?,
            format,
        })
    }

    /// What a token adds to the answer.
    pub(super) fn spell(&self, token: Token, vocab: Vocab) -> Vec<u8> {
        vocab.bytes(token, self.preserved_tokens.contains(&token))
    }

    pub(super) fn grammar<'m>(
        &self,
        vocab: Vocab<'m>,
    ) -> Result<Option<Grammar<'m>>, RequestError> {
        Grammar::new(vocab, &self.format).map_err(|cause| {
            RequestError::Invalid(format!(
                "no answer can be held to this schema or these tools: {cause}"
            ))
        })
    }
}

pub fn has_single_call(chat: &Chat) -> bool {
    chat.single_call || matches!(chat.tool_choice, ToolChoice::Named(_))
}
