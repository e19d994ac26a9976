//! A model's tokenizer, with what is derived from it once for all requests.

use std::sync::OnceLock;

use berth_ggml::{Model, Token};
use berth_grammar::Vocabulary;
use berth_protocol::RequestError;

use crate::sandbox::control_tokens::ControlTokens;

pub struct Tokenizer<'m> {
    pub model: &'m Model,
    pub control: ControlTokens,
    /// It takes longer than a small model's load, so it waits for the first grammar.
    token_trie: OnceLock<Result<Vocabulary, String>>,
}

impl<'m> Tokenizer<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self {
            model,
            control: ControlTokens::new(model.vocab().control_tokens()),
            token_trie: OnceLock::new(),
        }
    }

    pub fn has_token_trie(&self) -> bool {
        self.token_trie.get().is_some()
    }

    pub fn token_trie(&self) -> Result<&Vocabulary, RequestError> {
        let vocab = self.model.vocab();
        let bytes = |token| (!vocab.ends_answer(token)).then(|| vocab.bytes(token, true));
        let trie = self
            .token_trie
            .get_or_init(|| Vocabulary::new((0..vocab.size() as Token).map(bytes)));
        trie.as_ref().map_err(|cause| {
            RequestError::Failed(format!("the model's tokens fit no grammar: {cause}"))
        })
    }
}
