//! Generated GGUF models for tests and benchmarks.
//!
//! A [`Spec`] writes a model with seeded random weights that the engine loads and runs:
//! `Spec { experts: 32, weights: TensorType::Q4_K, ..Spec::moe() }.write(path)`.
//! [`hollow`] writes the header of a real model, for planning.

mod hollow;
mod layout;
mod spec;
pub mod tokenizer;
mod weights;

pub use berth_store::gguf::TensorType;
pub use hollow::{SHAPES, Shape, hollow};
pub use spec::{Family, Spec};
