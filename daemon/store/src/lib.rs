//! Model files: GGUF headers, shards, hub download and import.
