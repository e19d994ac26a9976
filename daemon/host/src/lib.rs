//! The host back end: runs the dense products, attention and the delta rule of the layers on the
//! host on berth's CPU kernels. It knows ggml's tensors, which the kernels do not.

#![allow(unsafe_code)]

mod claims;
mod coverage;
mod operation;

pub use claims::Claims;
pub use coverage::{format, instructions};
pub use operation::Operation;
