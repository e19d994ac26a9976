//! The errors of a child's jobs.

use berth_protocol::RequestError;

/// Why a model could not be loaded or go on, or a device not be lent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] berth_store::FileError),
    #[error(transparent)]
    Engine(#[from] berth_ggml::Error),
    #[error(transparent)]
    Experts(#[from] berth_experts::Error),
    #[error(transparent)]
    Pin(#[from] berth_pin::Error),
    #[error(transparent)]
    DeviceId(#[from] berth_plan::InvalidDeviceId),
    #[error("device {0:?} was not found; `ctl devices` lists those that are there")]
    NoDevice(String),
    #[error("{} was cut short, touched or written over while in use. Replace a model's file by renaming another over it", .0.display())]
    Rewritten(std::path::PathBuf),
    #[error("{} changed while it was being loaded. Load it again once it is whole", .0.display())]
    ChangedWhileLoading(std::path::PathBuf),
    #[error(
        "the engine cannot run this model with `kv = \"{0}\"`, or any quantised KV cache. Leave out `kv`"
    )]
    Kv(berth_plan::KvType),
    #[error("cannot start a process: {0}")]
    Fork(std::io::Error),
    #[error("the process with the model's tokenizer has ended, perhaps for lack of memory: {0}")]
    ForkServer(std::io::Error),
}

/// The engine's error in preparing a request, which is that request's fault.
pub fn invalid(error: berth_ggml::Error) -> RequestError {
    RequestError::Invalid(error.0)
}
