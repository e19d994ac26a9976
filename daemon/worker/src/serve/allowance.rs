//! Shares out the memory that a worker's sandboxes may take.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::wire::Limits;

/// A task up to this size never waits for a larger one.
const SMALL: u64 = 512 << 10;
/// For small tasks and for what any task keeps while it is answered, and for large tasks.
const POOLS: [u64; 2] = [1 << 30, 1536 << 20];

/// The engine's tokenizer takes up to 150 bytes for each byte of a word.
pub fn limits(task_bytes: usize) -> Limits {
    let bytes = task_bytes as u64;
    Limits {
        memory: POOLS[1].min((128 << 20) + 160 * bytes),
        time: Duration::from_secs(5 + (bytes >> 18)),
        is_large: bytes > SMALL,
    }
}

#[derive(Default)]
pub struct Allowances {
    used: [u64; 2],
    /// By their memory and their ids. The smallest goes first, as it is likely to be the quickest.
    waiting: [BTreeSet<(u64, u64)>; 2],
}

#[derive(Clone, Copy, Default)]
pub struct Allowance {
    pool: usize,
    memory: u64,
}

impl Allowances {
    /// Queues the request, unless it can have its allowance now.
    pub fn take(&mut self, id: u64, limits: Limits) -> Option<Allowance> {
        let (pool, memory) = (usize::from(limits.is_large), limits.memory);
        self.waiting[pool].insert((memory, id));
        let is_first = self.waiting[pool].first() == Some(&(memory, id));
        (is_first && self.used[pool] + memory <= POOLS[pool]).then(|| {
            self.waiting[pool].pop_first();
            self.used[pool] += memory;
            Allowance { pool, memory }
        })
    }

    pub fn leave_queue(&mut self, id: u64) {
        self.waiting
            .iter_mut()
            .for_each(|queue| queue.retain(|&(_, other)| other != id));
    }

    /// Gives back all but `memory`.
    pub fn shrink(&mut self, allowance: &mut Allowance, memory: u64) {
        self.used[allowance.pool] -= allowance.memory;
        self.used[0] += memory;
        *allowance = Allowance { pool: 0, memory };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_goes_first_and_a_small_one_never_waits_for_a_large() {
        let (mut all, [tiny, small, large]) =
            (Allowances::default(), [10, 400 << 10, 8 << 20].map(limits));
        let mut first = all.take(0, large).unwrap();
        assert!(all.take(1, large).is_none());
        let mut taken: Vec<_> = (2..).map_while(|id| all.take(id, small)).collect();
        assert_eq!(taken.len(), 5);
        assert!(all.take(8, tiny).is_none());

        all.shrink(&mut taken[0], 0);
        assert!(all.take(7, small).is_none() && all.take(8, tiny).is_some());
        all.shrink(&mut first, 1 << 20);
        assert!(all.take(1, large).is_some());
    }
}
