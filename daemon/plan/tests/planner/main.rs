//! The planner on made-up surveys. Real models' shapes are planned in the end-to-end tests.

mod cases;
mod fixtures;
mod ids;
mod kernels;
mod properties;
