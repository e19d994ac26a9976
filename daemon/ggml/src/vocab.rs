//! Text to tokens and back.

use std::marker::PhantomData;

use crate::{Error, Result, sys};

pub type Token = i32;

#[derive(Clone, Copy, Debug)]
pub struct Vocab<'m> {
    raw: *const sys::llama_vocab,
    model: PhantomData<&'m ()>,
}

// SAFETY: a vocabulary is immutable, and llama.h documents tokenising as thread-safe.
unsafe impl Send for Vocab<'_> {}
// SAFETY: as above.
unsafe impl Sync for Vocab<'_> {}

/// A token that marks structure, such as the start of a turn.
#[derive(Clone, Debug)]
pub struct ControlToken {
    pub token: Token,
    pub text: String,
    /// It swallows the white space before it.
    pub strips_left: bool,
    pub strips_right: bool,
}

impl<'m> Vocab<'m> {
    /// # Safety
    /// The model lives for `'m`.
    pub(crate) unsafe fn of(model: *const sys::llama_model) -> Self {
        Self {
            // SAFETY: the caller's promise.
            raw: unsafe { sys::llama_model_get_vocab(model) },
            model: PhantomData,
        }
    }

    pub fn size(self) -> usize {
        // SAFETY: the vocabulary is live.
        unsafe { sys::llama_vocab_n_tokens(self.raw) as usize }
    }

    pub fn contains(self, token: Token) -> bool {
        usize::try_from(token).is_ok_and(|index| index < self.size())
    }

    /// False for a file that holds no tokenizer.
    pub fn has_text(self) -> bool {
        // SAFETY: the vocabulary is live.
        unsafe { sys::llama_vocab_type(self.raw) != sys::LLAMA_VOCAB_TYPE_NONE }
    }

    /// The token that every prompt starts with, if the model wants one.
    pub fn start(self) -> Option<Token> {
        // SAFETY: the vocabulary is live.
        unsafe { sys::llama_vocab_get_add_bos(self.raw).then(|| sys::llama_vocab_bos(self.raw)) }
            .filter(|&token| self.contains(token))
    }

    /// Whether the model ends its answer with this token.
    pub fn ends_answer(self, token: Token) -> bool {
        // SAFETY: the vocabulary is live; this is a look-up in a set.
        unsafe { sys::llama_vocab_is_eog(self.raw, token) }
    }

    /// The tokens that the model's file says are never to be sampled.
    pub fn suppressed(self) -> Vec<Token> {
        let mut count = 0;
        // SAFETY: the vocabulary is live, and gives a list of `count` tokens.
        unsafe {
            let first = sys::llama_vocab_get_suppress_tokens(self.raw, &mut count);
            (0..count as usize).map(|index| *first.add(index)).collect()
        }
    }

    /// Adds no start or end token. Without `parse_control`, control tokens are spelt out as text.
    pub fn tokenize(self, text: &str, parse_control: bool) -> Result<Vec<Token>> {
        self.tokens_of(text, false, parse_control)
    }

    /// Plain text, between whichever start and end tokens the model was trained to embed it with.
    pub fn tokenize_document(self, text: &str) -> Result<Vec<Token>> {
        self.tokens_of(text, true, false)
    }

    fn tokens_of(self, text: &str, add_control: bool, parse_control: bool) -> Result<Vec<Token>> {
        let refused = || Error("the model's tokenizer cannot take this text".into());
        let length = i32::try_from(text.len())
            .ok()
            .filter(|_| self.has_text())
            .ok_or_else(refused)?;
        let mut tokens = vec![0; text.len() + 1];
        loop {
            let (room, mut count) = (tokens.len() as i32, 0);
            // SAFETY: the engine reads `length` bytes and writes at most `room` tokens.
            let done = unsafe {
                let text = text.as_ptr().cast();
                sys::berth_tokenize(
                    self.raw,
                    text,
                    length,
                    tokens.as_mut_ptr(),
                    room,
                    add_control,
                    parse_control,
                    &mut count,
                )
            };
            if !done || count == i32::MIN {
                return Err(refused());
            }
            // A negative count is the room that it needs.
            tokens.resize(count.unsigned_abs() as usize, 0);
            if count >= 0 {
                return Ok(tokens);
            }
        }
    }

    /// A token's bytes, which may be part of a character. A control token has none unless `control`.
    pub fn bytes(self, token: Token, control: bool) -> Vec<u8> {
        if !self.has_text() || !self.contains(token) {
            return Vec::new();
        }
        let mut bytes = vec![0; 32];
        loop {
            let room = bytes.len() as i32;
            // SAFETY: the token is in range, and the engine writes at most `room` bytes.
            let count = unsafe {
                sys::llama_token_to_piece(
                    self.raw,
                    token,
                    bytes.as_mut_ptr().cast(),
                    room,
                    0,
                    control,
                )
            };
            bytes.resize(count.unsigned_abs() as usize, 0);
            if count >= 0 {
                return bytes;
            }
        }
    }

    /// The tokens that [`Self::tokenize`] finds only with `parse_control`.
    pub fn control_tokens(self) -> Vec<ControlToken> {
        let tokens = if self.has_text() {
            0..self.size() as Token
        } else {
            0..0
        };
        let describe = |token| {
            // SAFETY: the token is in range, and its text is a C string.
            let (attributes, text) = unsafe {
                (
                    sys::llama_vocab_get_attr(self.raw, token),
                    sys::llama_vocab_get_text(self.raw, token),
                )
            };
            let has = |attribute| attributes & attribute != 0;
            has(sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN).then(|| {
                ControlToken {
                    token,
                    // SAFETY: as above.
                    text: unsafe { crate::owned(text) },
                    strips_left: has(sys::LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right: has(sys::LLAMA_TOKEN_ATTR_RSTRIP),
                }
            })
        };
        tokens
            .filter_map(describe)
            .filter(|control| !control.text.is_empty())
            .collect()
    }
}
