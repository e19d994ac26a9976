//! Says which tokens keep an answer within its format.

use std::ptr::NonNull;

use crate::runtime::failure;
use crate::text::{to_json, with_sink};
use crate::{ChatFormat, Result, Token, Vocab, sys};

#[derive(Debug)]
pub struct Grammar<'m> {
    raw: NonNull<sys::llama_grammar>,
    vocab: Vocab<'m>,
}

// SAFETY: beside the vocabulary, a grammar is owned data, tied to no thread.
unsafe impl Send for Grammar<'_> {}

impl<'m> Grammar<'m> {
    /// `None` for a format that takes any text.
    pub fn new(vocab: Vocab<'m>, format: &ChatFormat) -> Result<Option<Self>> {
        if format.grammar.is_empty() {
            return Ok(None);
        }
        let format = to_json(format);
        // SAFETY: the grammar keeps a pointer only to the vocabulary, which it borrows.
        let (raw, cause) = with_sink(|sink, user| unsafe {
            sys::berth_grammar_new(vocab.raw(), format.as_ptr(), sink, user)
        });
        let raw = NonNull::new(raw).ok_or_else(|| failure(cause))?;
        Ok(Some(Self { raw, vocab }))
    }

    /// Those of `tokens` that may come next.
    pub fn allowed(&self, tokens: impl IntoIterator<Item = Token>) -> Vec<Token> {
        let size = self.vocab.size() as Token;
        let mut candidates: Vec<_> = (tokens.into_iter().filter(|id| (0..size).contains(id)))
            .map(|id| sys::llama_token_data {
                id,
                logit: 0.0,
                p: 0.0,
            })
            .collect();
        let mut list = sys::llama_token_data_array {
            data: candidates.as_mut_ptr(),
            size: candidates.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: `list` describes the candidates, each of which is in the vocabulary.
        unsafe { sys::berth_grammar_apply(self.raw.as_ptr(), &mut list) };
        let kept = candidates.iter().filter(|candidate| candidate.logit == 0.0);
        kept.map(|candidate| candidate.id).collect()
    }

    /// Moves on by a token. False if that breaks the format, after which no token is allowed.
    pub fn accept(&mut self, token: Token) -> bool {
        // SAFETY: the grammar is live, and sees no end token, on which it might abort.
        self.vocab.ends_answer(token)
            || unsafe { sys::berth_grammar_accept(self.raw.as_ptr(), token) }
    }
}

impl Drop for Grammar<'_> {
    fn drop(&mut self) {
        // SAFETY: we own the grammar.
        unsafe { sys::berth_grammar_free(self.raw.as_ptr()) }
    }
}
