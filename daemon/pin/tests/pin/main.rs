//! Pins on the real kernel, and against the stand-in driver in `tests/cuda`.

#![allow(unsafe_code)]

mod child;
mod devices;
mod driver;
mod experts;
mod locks;
mod page_out;
mod registration;
mod rules;
