//! Generated GGUF models for tests and benchmarks.
//!
//! A [`Spec`] writes a model with seeded random weights that the engine loads and runs:
//! `Spec { experts: 32, weights: TensorType::Q4_K, ..Spec::moe() }.write(path)`.
//! [`hollow`] writes the header of a real model, for planning.

mod blocks;
mod families;
mod hollow;
mod layout;
mod mix;
mod spec;
mod templates;
pub mod tokenizer;
mod weights;

pub use berth_store::gguf::TensorType;
pub use blocks::WEIGHT_TYPES;
pub use families::{Family, SLIDING_WINDOW};
pub use hollow::{SHAPES, Shape, hollow};
pub use mix::Mix;
pub use spec::{Recurrence, Spec};
pub use templates::real_template;
