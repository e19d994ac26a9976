//! The GGUF format: a header of metadata and tensor descriptions, then the tensors' bytes.

mod format;
mod read;
mod tensor;
mod value;
mod write;

use format::{MAGIC, alignment};
pub use read::{Header, HeaderError};
pub use tensor::{Tensor, TensorShape, TensorType};
pub use value::{Metadata, Value};
pub use write::{Writer, write_sparse};

/// A shard's place among the shards, from 0.
pub const SPLIT_INDEX: &str = "split.no";
pub const SPLIT_COUNT: &str = "split.count";
/// The tensors of all shards together.
pub const SPLIT_TENSORS: &str = "split.tensors.count";

/// How the file name of a shard ends. `index` counts from 0.
pub fn shard_suffix(index: u64, count: u64) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}
