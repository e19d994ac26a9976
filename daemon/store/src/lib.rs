//! Model files: GGUF headers, shards, hub download and import.
//!
//! Nothing here calls the engine, and reading a model maps no file, so the supervisor may use it.

mod files;
pub mod gguf;
mod import;
mod pull;
mod store;

pub use files::{FileError, ModelFiles, Stamp};
pub use pull::{PullError, Quantizer, pull};
pub use store::{Store, StoreError};
