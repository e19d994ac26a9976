//! The expert executor: runs a model's routed experts on whichever devices hold them, and the
//! rest on the host. It replays the operations that the engine gives it, so it knows no architecture.
//!
//! [`Adapters`] go into the model's options before it is loaded; the [`Executor`] starts after.

#![allow(unsafe_code)]

mod adapter;
mod arena;
mod bank;
mod cache;
mod dispatch;
mod error;
mod executor;
mod heat;
mod heat_file;
mod layout;
mod names;
mod pin_thread;
mod program;
mod recipe;
mod region;
mod replay;
mod share;
mod slots;
mod station;
mod stream;
mod weights;

pub use adapter::{Adapters, mapped_type};
pub use cache::{Cache, Move, Pool};
pub use error::{Error, Result};
pub use executor::{Executor, Options};
pub use heat::Heat;
pub use layout::{Held, Site, dry_run};
pub use names::{DOWN, EMBEDDINGS, expert_layer, expert_pattern, in_layer};
pub use pin_thread::{PinControl, PinInbox};
pub use station::Traffic;
pub use stream::Streaming;
pub use weights::survey_experts;
