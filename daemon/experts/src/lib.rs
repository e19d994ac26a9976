//! The expert executor: routed experts over several devices and the host.
