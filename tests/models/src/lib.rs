//! Generated GGUF models for tests and benchmarks.
