//! The expert executor: runs a model's routed experts on whichever devices hold them, and the
//! rest on the host. It replays the operations that the engine gives it, so it knows no architecture.
//!
//! [`Adapters`] go into the model's options before it is loaded; the [`Executor`] starts after.

#![allow(unsafe_code)]

mod adapter;
mod bank;
mod cache;
mod coverage;
mod dense;
mod dispatch;
mod executor;
mod heat;
mod heat_file;
mod layout;
mod mover;
mod recipe;
mod region;
mod replay;
mod share;
mod slots;
mod station;
mod stream;
mod tensor;
mod weights;

pub use adapter::{Adapters, mapped_type};
pub use cache::{Cache, Move, Pool};
pub use executor::{Counts, Executor, Options};
pub use heat::Heat;
pub use layout::{Held, Site, dry_run};
pub use mover::Handle;
pub use recipe::HostKernels;
pub use station::Traffic;
pub use stream::Streaming;
pub use weights::{expert_layer, expert_pattern};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] berth_ggml::Error),
    #[error(transparent)]
    Pin(#[from] berth_pin::Error),
    #[error(
        "device {device:?} cannot run {operation} for this model's experts; take it out of `hot` and `cold`"
    )]
    Unsupported { device: String, operation: String },
    #[error("device {0:?} failed to run its experts")]
    DeviceFailed(String),
    #[error("device {0:?} has too little scratch memory for one expert's activations")]
    NoScratch(String),
    #[error(
        "berth cannot divide this model's experts ({0}); choose a policy under which they all fit on devices"
    )]
    Unfamiliar(String),
    #[error(
        "the router chose expert {id} of {experts} in layer {layer}; the model's file is damaged"
    )]
    BadExpert { layer: u32, id: i32, experts: usize },
}

pub type Result<T> = std::result::Result<T, Error>;
