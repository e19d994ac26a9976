//! End-to-end tests, as one binary with a module for each topic, because linking is slow.
