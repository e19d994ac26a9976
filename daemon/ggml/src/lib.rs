//! Bindings to llama.cpp and ggml, and thin safe wrappers.
//!
//! The engine aborts on a driver error or a bad file, so only `berthd`'s children call this crate.

#![allow(unsafe_code)]

// Links the engine; its own bindings cover only the public headers.
extern crate llama_cpp_sys_2;

mod backend;
mod buffer;
mod context;
mod custom;
mod device;
mod dummy_device;
mod error;
mod event;
mod model;
mod parser;
mod progress;
mod quantize;
mod rpc;
mod runtime;
mod sampler;
pub mod sys;
mod template;
mod tensor;
mod text;
mod vocab;
mod weight;

pub use backend::Backend;
pub use buffer::{Buffer, BufferType};
pub use context::{Batch, CacheType, Context, ContextOptions, MemoryUse};
pub use custom::{CustomDevice, Optimize};
pub use device::{Device, DeviceKind};
pub use dummy_device::{DummyDevice, StateTensor};
pub use error::{Error, Result};
pub use event::Event;
pub use model::{BlankVocabulary, Embedder, LoadMode, Model, ModelOptions};
pub use parser::{Parsed, ParsedCall, Parser};
pub use progress::{note_progress, progress};
pub use quantize::{Quant, quantize};
pub use runtime::init;
pub use sampler::{Sampler, SamplerOptions};
pub use template::{CallPolicy, ChatFormat, Conversation, Rendered, Template, Trigger};
pub use tensor::Tensor;
use text::{c_path, owned};
pub use vocab::{ControlToken, Token, Vocab};
pub use weight::Weight;
