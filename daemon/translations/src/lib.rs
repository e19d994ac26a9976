//! OpenAI's and Anthropic's APIs, translated onto one [`berth_protocol::Task`] and from one list of
//! answers. Nothing here does I/O.

pub mod anthropic;
pub mod embeddings;
mod error;
mod fields;
pub mod models;
pub mod openai;
mod reading;
pub mod responses;
mod writing;

pub use error::ApiError;
pub use fields::Fields;
pub use reading::{parsed_size, read_json};
pub use writing::transcript::Transcript;
pub use writing::{GenerationRequest, ReplyWriter, SseStream};
