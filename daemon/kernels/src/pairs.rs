//! Pairs of an input row and an expert, and how their work is cut into tasks.

use std::ops::Range;

use crate::input::GROUP;
use crate::product::{Products, TILE_TOKENS};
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
    all: Vec<Pair>,
    /// Each expert's run of them.
    experts: Vec<Range<usize>>,
}

impl Pairs {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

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
///
/// A core reads two distant streams of memory faster than one. So where reading is what takes the
/// time, tasks cover only the first half of the rows, and take the same rows of the second along.
pub(crate) struct Phase<'k> {
    pairs: &'k Pairs,
    rows: usize,
    /// Where the second stream starts; `rows` if there is none.
    middle: usize,
    rows_per_task: usize,
    /// Tasks for each expert.
    cuts: usize,
    runs: &'k Runs,
}

impl<'k> Phase<'k> {
    pub(crate) fn new(pairs: &'k Pairs, rows: usize, runs: &'k mut Runs) -> Self {
        let (experts, wanted) = (pairs.experts.len(), runs.threads() * TASKS_PER_THREAD);
        let (middle, rows_per_task) = if pairs.experts.iter().any(|pairs| pairs.len() > FEW_TOKENS)
        {
            // Many tokens are read again for each task, so those get long ones.
            let length = rows.div_ceil(wanted.div_ceil(experts));
            (rows, length.next_multiple_of(GROUP).min(LONGEST_TASK))
        } else if experts * rows >= wanted * GROUP {
            (rows.div_ceil(2).next_multiple_of(GROUP).min(rows), GROUP)
        } else {
            (rows, GROUP)
        };
        let cuts = middle.div_ceil(rows_per_task);
        runs.deal(experts * cuts);
        Self {
            pairs,
            rows,
            middle,
            rows_per_task,
            cuts,
            runs,
        }
    }

    #[inline]
    fn start_of(&self, task: usize) -> Start {
        let pairs = &self.pairs.experts[task / self.cuts];
        Start {
            expert: self.pairs.all[pairs.start].expert,
            row: task % self.cuts * self.rows_per_task,
        }
    }

    /// Where each stream is, when the first is at `start`.
    #[inline(always)]
    fn streams(&self, start: Start) -> [Start; 2] {
        let row = start.row + self.middle;
        [
            start,
            if row < self.rows {
                Start { row, ..start }
            } else {
                start
            },
        ]
    }

    /// Where this thread will begin.
    pub(crate) fn first_of(&self, member: &Member) -> Option<[Start; 2]> {
        let task = self.runs.dealt_to(member).next()?;
        Some(self.streams(self.start_of(task)))
    }

    /// Gives this thread's work to `work`.
    #[inline(always)]
    pub(crate) fn each_piece(&self, member: &Member, mut work: impl FnMut(&Piece)) {
        let own = self.runs.dealt_to(member);
        self.runs.each_task(
            member,
            #[inline(always)]
            |task| {
                let (pairs, start) = (&self.pairs.experts[task / self.cuts], self.start_of(task));
                let end = self.middle.min(start.row + self.rows_per_task);
                let following = own.contains(&(task + 1)).then(|| self.start_of(task + 1));
                // Of nearly equal length, since a short one would pay as much for unpacking.
                let length = pairs.len().div_ceil(pairs.len().div_ceil(TILE_TOKENS));
                for first in pairs.clone().step_by(length) {
                    for row in (start.row..end).step_by(GROUP) {
                        let groups =
                            [row, row + self.middle].map(|row| row..self.rows.min(row + GROUP));
                        let next = Start {
                            row: row + GROUP,
                            ..start
                        };
                        let next = if next.row < end {
                            Some(next)
                        } else {
                            following
                        };
                        work(&Piece {
                            expert: start.expert,
                            first,
                            pairs: &self.pairs.all[first..pairs.end.min(first + length)],
                            groups: &groups[..if groups[1].is_empty() { 1 } else { 2 }],
                            next: next.map(|next| self.streams(next)),
                        });
                    }
                }
            },
        );
    }
}

/// A row of an expert.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub expert: usize,
    pub row: usize,
}

/// A tile of one expert's pairs, and some of its rows.
pub(crate) struct Piece<'k> {
    pub expert: usize,
    /// The index of the first pair.
    first: usize,
    pub pairs: &'k [Pair],
    /// Up to a group of rows from each stream.
    pub groups: &'k [Range<usize>],
    /// Where each stream is likely to go on.
    pub next: Option<[Start; 2]>,
}

impl Piece<'_> {
    #[inline]
    pub(crate) fn indices(&self) -> Range<usize> {
        self.first..self.first + self.pairs.len()
    }

    #[inline]
    pub(crate) fn inputs(&self) -> impl Iterator<Item = usize> {
        self.pairs.iter().map(|pair| pair.input)
    }

    /// The part of a tile that its products take: each pair's for one group, then for the other.
    #[inline]
    pub(crate) fn room<'t>(&self, tile: &'t mut [Products]) -> &'t mut [Products] {
        &mut tile[..self.groups.len() * self.pairs.len()]
    }

    /// Each group of rows, with its pairs' products.
    #[inline]
    pub(crate) fn by_group<'t>(
        &self,
        products: &'t mut [Products],
    ) -> impl Iterator<Item = (&Range<usize>, &'t mut [Products])> {
        self.groups
            .iter()
            .zip(products.chunks_mut(self.pairs.len()))
    }
}
