//! Forks a process, and bounds its time and memory.

#![allow(unsafe_code)]

mod fork;
mod limits;

pub use fork::{fork, pass_socket, take_socket};
pub use limits::{give_back_heap, give_way, limit_memory, limit_time, own_memory};
