//! Pins on the real kernel, and against the mock driver in `tests/cuda`.

#![allow(unsafe_code)]

mod child;
mod devices;
mod driver;
mod experts;
mod locks;
mod mock_driver;
mod page_out;
mod registration;
