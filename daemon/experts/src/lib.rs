//! The expert executor: runs a model's routed experts on whichever devices hold them, and the
//! rest on the host. It repeats the operations of the engine's graph, so it knows no architecture.
//!
//! [`Adapters`] go into the model's options before it is loaded; the [`Executor`] starts after.
//! In a step, an `adapter` finds each layer's `subgraph`: the nodes of llama.cpp's `build_moe_ffn`
//! from the first `MUL_MAT_ID` to the last. `dispatch` partitions its assignments (a token and one
//! of its experts) by the `slot_buffer` that holds the expert, and each `device_queue` runs its
//! own as an `expert_batch`. A layer's dense device is the one that runs the rest of that layer.
//! A prefill goes through each device's `stream`.

#![allow(unsafe_code)]

mod adapter;
mod allocation;
mod arena;
mod cache;
mod costs;
mod device_graph;
mod device_queue;
mod devices;
mod dispatch;
mod error;
mod executor;
mod expert_batch;
mod fused_ffn;
mod heat;
mod heat_file;
mod host_share;
mod mailbox;
mod names;
mod partition;
mod pieces;
mod pin_thread;
mod program;
mod run;
mod self_check;
mod slot_buffer;
mod slot_sizes;
mod slot_table;
mod stream;
mod subgraph;
mod support;
mod traffic;
mod weights;

pub use adapter::{Adapters, mapped_type};
pub use allocation::{ExpertBytes, PlacedDevice};
pub use cache::{CachePool, ExpertCache};
pub use costs::Streaming;
pub use error::{Error, Result};
pub use executor::{Executor, ExecutorOptions, dry_run};
pub use heat::Heat;
pub use names::{DOWN, EMBEDDINGS, expert_layer, expert_pattern, in_layer};
pub use pin_thread::{PinControl, PinInbox};
pub use traffic::Traffic;
pub use weights::survey_experts;
