//! What the stand-in for CUDA has counted, in every process.

use std::{env, fs};

/// For some work, or for one token of it.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub launches: f64,
    pub blocks: f64,
    /// Those of the products by quantised experts, in a large batch.
    pub expert_blocks: f64,
    pub graph_launches: f64,
    /// Of the host for a kernel.
    pub waits: f64,
    pub pinned_copies: f64,
    pub pageable_copies: f64,
    pub uploaded_bytes: f64,
}

/// In the order of tests/cuda/runtime.cpp.
fn read() -> [u64; 8] {
    let path = env::var_os("CUDA_CALLS").expect("`make test-cuda-calls` sets CUDA_CALLS");
    let bytes = fs::read(path).expect("the file of counts");
    std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index]))
}

/// What `work` adds.
pub struct Added([f64; 8]);

impl Added {
    pub fn by(work: impl FnOnce()) -> Self {
        let before = read();
        work();
        let after = read();
        Self(std::array::from_fn(|index| {
            (after[index] - before[index]) as f64
        }))
    }

    pub fn less(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - other.0[index]))
    }

    pub fn each(&self, tokens: usize) -> Counts {
        let each = self.0.map(|count| count / tokens as f64);
        Counts {
            launches: each[0],
            blocks: each[1],
            expert_blocks: each[2],
            graph_launches: each[3],
            waits: each[4],
            pinned_copies: each[5],
            pageable_copies: each[6],
            uploaded_bytes: each[7],
        }
    }
}
