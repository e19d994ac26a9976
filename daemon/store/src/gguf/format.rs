//! What the reader and the writer must agree on.

use super::value::{Metadata, Value};

pub const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

/// `None` if the metadata asks for one that is not a power of two.
pub fn alignment(metadata: &Metadata) -> Option<u64> {
    match metadata.get(ALIGNMENT_KEY) {
        None => Some(DEFAULT_ALIGNMENT),
        Some(&Value::U32(bytes)) if bytes.is_power_of_two() => Some(bytes.into()),
        Some(_) => None,
    }
}
