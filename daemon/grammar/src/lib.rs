//! Holds an answer to its chat format and to its JSON schemas.
//!
//! The engine describes a chat format as a PEG, from which it parses answers. It is shown only an
//! [`Outline`] of the tools. This crate writes that PEG as a grammar for llguidance, with the real
//! schemas in the places of the values. Errors are sentences for the client.

mod arguments;
mod format;
mod lark;
mod limits;
mod mask;
mod matcher;
mod outline;
mod peg;
mod schema;
mod strings;
mod values;

pub use format::Rules;
pub use mask::Mask;
pub use matcher::{Grammar, Start, Vocabulary};
pub use outline::{Detail, Outline};
pub use peg::Peg;
pub use schema::Schema;
