//! Bindings to llama.cpp and ggml, and thin safe wrappers.
