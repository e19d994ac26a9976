//! End-to-end tests, as one binary with a module for each topic, because linking is slow.
mod admission;
mod api;
mod cache;
mod config;
mod ctl;
mod generated;
mod import;
mod lifecycle;
mod model_files;
mod pinning;
mod plan_lent;
mod plan_rigs;
mod pull;
mod pulled;
mod tiny;
mod vulkan;
mod worker;
