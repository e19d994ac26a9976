//! Page-locked host memory, within a lease. The only caller of `mlock` and `cuMemHostRegister`.

#![allow(unsafe_code)]

mod chunks;
mod cuda;
mod error;
mod pages;
mod pins;
mod staging;
mod upload;

pub use cuda::{CudaDevice, CudaRegistry, cuda_devices};
pub use error::Error;
pub use pages::page_size;
pub use pins::{Backing, PinSetup, Pins};
pub use staging::MAX_COPY;
pub use upload::UploadSink;
