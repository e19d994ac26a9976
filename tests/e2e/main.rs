//! End-to-end tests, as one binary with a module for each topic, because linking is slow.
mod import;
mod model_files;
mod pull;
