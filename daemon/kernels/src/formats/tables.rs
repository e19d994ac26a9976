//! ggml's look-up tables, which the build script copies from its source.

include!(concat!(env!("OUT_DIR"), "/tables.rs"));
