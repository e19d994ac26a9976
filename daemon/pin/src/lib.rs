//! Page-locked host memory, within a lease. The only caller of `mlock` and `cuMemHostRegister`.

#![allow(unsafe_code)]

mod cuda;
mod error;
mod granules;
mod pages;
mod pins;
mod staging;
mod upload;

pub use cuda::{CudaDevice, Registrar, cuda_devices};
pub use error::Error;
pub use pages::page_size;
pub use pins::{Backing, Lease, PinSetup, Pinned, Pins};
pub use staging::PIECE;
pub use upload::Sink;
