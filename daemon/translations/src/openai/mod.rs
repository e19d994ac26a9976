//! OpenAI's chat and completion APIs.

mod reply;
mod request;

pub(crate) use self::request::HINTS;
pub use self::request::{parse_chat, parse_completion};
