//! Anthropic's Messages API.

mod blocks;
mod reply;
mod request;

pub use self::reply::{envelope, token_count};
pub use self::request::{parse, parse_count};
