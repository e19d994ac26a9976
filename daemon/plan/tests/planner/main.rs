//! The planner on made-up surveys. Real models' shapes are planned in the end-to-end tests.

mod cases;
mod fixtures;
mod gpus;
mod ids;
mod kernels;
mod properties;
