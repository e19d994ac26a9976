//! The GGUF format: a header of metadata and tensor descriptions, then the tensors' bytes.

mod read;
mod tensor;
mod value;
mod write;

pub use read::{Header, HeaderError};
pub use tensor::{Tensor, TensorShape, TensorType};
pub use value::{Metadata, Value};
pub use write::{Writer, write_sparse};

const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

/// A shard's place among the shards, from 0.
pub const SPLIT_INDEX: &str = "split.no";
pub const SPLIT_COUNT: &str = "split.count";
/// The tensors of all shards together.
pub const SPLIT_TENSORS: &str = "split.tensors.count";

/// How the file name of a shard ends. `index` counts from 0.
pub fn shard_suffix(index: u64, count: u64) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// `None` if the metadata asks for one that is not a power of two.
fn alignment(metadata: &Metadata) -> Option<u64> {
    match metadata.get(ALIGNMENT_KEY) {
        None => Some(DEFAULT_ALIGNMENT),
        Some(&Value::U32(bytes)) if bytes.is_power_of_two() => Some(bytes.into()),
        Some(_) => None,
    }
}
