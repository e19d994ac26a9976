//! Pairs of an input row and an expert, and how their work is cut into tasks.

use std::ops::Range;

use crate::input::GROUP;
use crate::product::TILE_TOKENS;
use crate::team::{Member, Runs};

/// In rows, whose weights stay in the L2 cache from one tile of tokens to the next.
const LONGEST_TASK: usize = 256;
/// In a large batch, enough that threads finish together.
const TASKS_PER_THREAD: usize = 8;
/// Up to this many tokens an expert, a product's time is that of reading its weights.
const FEW_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub expert: usize,
    pub input: usize,
    pub output: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Pairs {
    /// Sorted by expert.
    pub all: Vec<Pair>,
    /// Each expert's run of them.
    experts: Vec<Range<usize>>,
}

impl Pairs {
    /// # Panics
    /// Unless their outputs rise, and their inputs and outputs are fewer than these.
    pub(crate) fn set(&mut self, pairs: impl Iterator<Item = Pair>, inputs: usize, outputs: usize) {
        self.all.clear();
        self.all.extend(pairs);
        assert!(self.all.is_sorted_by(|a, b| a.output < b.output));
        assert!(
            self.all
                .iter()
                .all(|pair| pair.input < inputs && pair.output < outputs)
        );
        self.all.sort_by_key(|pair| pair.expert);
        self.experts.clear();
        for run in self.all.chunk_by(|a, b| a.expert == b.expert) {
            let start = self.experts.last().map_or(0, |run| run.end);
            self.experts.push(start..start + run.len());
        }
    }
}

/// Cuts each expert's rows into tasks.
pub(crate) struct Phase<'k> {
    experts: &'k [Range<usize>],
    rows: usize,
    rows_per_task: usize,
    runs: &'k Runs,
}

impl<'k> Phase<'k> {
    pub(crate) fn new(pairs: &'k Pairs, rows: usize, runs: &'k mut Runs) -> Self {
        let experts = &pairs.experts;
        let rows_per_task = if experts.iter().all(|pairs| pairs.len() <= FEW_TOKENS) {
            // Two groups where there are plenty, since taking a task stalls the reads under way.
            if experts.len() * rows >= 8 * GROUP * runs.threads() {
                2 * GROUP
            } else {
                GROUP
            }
        } else {
            // Many tokens are read again for each task, so those get long ones.
            let cuts = (runs.threads() * TASKS_PER_THREAD).div_ceil(experts.len());
            rows.div_ceil(cuts)
                .next_multiple_of(GROUP)
                .min(LONGEST_TASK)
        };
        runs.deal(experts.len() * rows.div_ceil(rows_per_task));
        Self {
            experts,
            rows,
            rows_per_task,
            runs,
        }
    }

    /// This thread's work: a tile of one expert's pairs, and a group of its rows, at a time.
    #[inline(always)]
    pub(crate) fn work(&self, member: &Member, mut work: impl FnMut(Range<usize>, Range<usize>)) {
        let cuts = self.rows.div_ceil(self.rows_per_task);
        for task in self.runs.tasks_of(member) {
            let (pairs, first) = (&self.experts[task / cuts], task % cuts * self.rows_per_task);
            let end = self.rows.min(first + self.rows_per_task);
            // Of nearly equal length, since a short one would pay as much for unpacking.
            let length = pairs.len().div_ceil(pairs.len().div_ceil(TILE_TOKENS));
            for start in pairs.clone().step_by(length) {
                for row in (first..end).step_by(GROUP) {
                    work(
                        start..pairs.end.min(start + length),
                        row..end.min(row + GROUP),
                    );
                }
            }
        }
    }
}
