//! Bindings to llama.cpp and ggml, and thin safe wrappers.
//!
//! The engine aborts on a driver error or a bad file, so only `berthd`'s children call this crate.

#![allow(unsafe_code)]

// Links the engine; its own bindings cover only the public headers.
extern crate llama_cpp_sys_2;

mod backend;
mod context;
mod device;
mod grammar;
mod model;
mod parser;
mod progress;
mod quantize;
mod runtime;
mod sampler;
mod sink;
mod standin;
mod template;
mod vocab;

pub use backend::{Backend, Buffer, BufferType};
pub use context::{Batch, CacheType, Context, ContextOptions, MemoryUse};
pub use device::{Device, DeviceKind};
pub use grammar::Grammar;
pub use model::{BlankVocabulary, Embedder, LoadMode, Model, ModelOptions, Weight};
pub use parser::{Parsed, ParsedCall, Parser};
pub use progress::{note_progress, progress};
pub use quantize::{Quant, quantize};
pub use runtime::init;
pub use sampler::{Sampler, SamplerOptions};
pub use standin::{StandIn, StateTensor};
pub use template::{Calls, Conversation, Format, Rendered, Template, Trigger};
pub use vocab::{ControlToken, Token, Vocab};

/// The raw bindings, internal back-end headers included.
#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unnecessary_transmutes,
    unsafe_op_in_unsafe_fn
)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// What the engine could not do, with the cause that it logged.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Error(format!("{path:?} holds a NUL byte")))
}

/// Copies a C string; null becomes the empty string.
///
/// # Safety
/// `text` is null or NUL-terminated.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}
