//! Finds the reasoning, the text and the tool calls in what a model has written.

use std::ptr::NonNull;

use serde::Deserialize;

use crate::text::{from_json, to_json, with_sink};
use crate::{ChatFormat, Error, Result, sys};

#[derive(Debug)]
pub struct Parser(NonNull<sys::berth_parser>);

// SAFETY: the parser is owned data, tied to no thread.
unsafe impl Send for Parser {}
// SAFETY: parsing only reads it, and keeps its state in a context of its own.
unsafe impl Sync for Parser {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Parsed {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ParsedCall>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ParsedCall {
    /// Empty for the many models that write none.
    pub id: String,
    pub name: String,
    /// JSON, as far as it has been written.
    pub arguments: String,
}

impl Parser {
    pub fn new(format: &ChatFormat) -> Result<Self> {
        let format = to_json(format);
        // SAFETY: the parser keeps no pointer to any argument.
        let (raw, cause) =
            with_sink(|sink, user| unsafe { sys::berth_parser_new(format.as_ptr(), sink, user) });
        NonNull::new(raw).map(Self).ok_or(Error(cause))
    }

    /// `answer` is all that follows the prompt. If it is `partial`, what may yet turn out to be
    /// a tag is left out.
    pub fn parse(&self, answer: &str, partial: bool) -> Result<Parsed> {
        let (text, length) = (answer.as_ptr().cast(), answer.len());
        // SAFETY: the parser is live, and the shim reads `length` bytes.
        from_json(with_sink(|sink, user| unsafe {
            sys::berth_parser_parse(self.0.as_ptr(), text, length, partial, sink, user)
        }))
    }
}

impl Drop for Parser {
    fn drop(&mut self) {
        // SAFETY: we own the parser.
        unsafe { sys::berth_parser_free(self.0.as_ptr()) }
    }
}
