//! OpenAI's Responses API, without its stored state.

mod input;
mod reply;
mod request;

pub use self::request::parse;
