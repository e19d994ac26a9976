//! Assignments of input rows to experts, and how their work is cut into items for the threads.

use std::ops::Range;

use crate::product::{Products, TILE_TOKENS};
use crate::rows::GROUP;
use crate::team::{Member, ThreadQueues};

/// In rows. That many rows of weights stay in the L2 cache from one tile of tokens to the next.
const LONGEST_ITEM: usize = 256;
/// In a large batch, enough that threads finish together.
const ITEMS_PER_THREAD: usize = 8;
/// Up to this many tokens an expert, a product's time is that of reading its weights.
const FEW_TOKENS: usize = 8;

/// An expert, with the numbers of its input's row and its output's.
#[derive(Clone, Copy, Debug)]
pub struct Assignment {
    pub expert: usize,
    pub input: usize,
    pub output: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Assignments {
    /// Sorted by expert.
    all: Vec<Assignment>,
    /// Each expert's run of them.
    experts: Vec<Range<usize>>,
}

impl Assignments {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// # Panics
    /// Unless their outputs rise, and their inputs and outputs are fewer than these.
    pub(crate) fn set(
        &mut self,
        assignments: impl Iterator<Item = Assignment>,
        inputs: usize,
        outputs: usize,
    ) {
        self.all.clear();
        self.all.extend(assignments);
        assert!(self.all.is_sorted_by(|a, b| a.output < b.output));
        let exists = |it: &Assignment| it.input < inputs && it.output < outputs;
        assert!(self.all.iter().all(exists));
        self.all.sort_by_key(|assignment| assignment.expert);
        self.experts.clear();
        for run in self.all.chunk_by(|a, b| a.expert == b.expert) {
            let start = self.experts.last().map_or(0, |run| run.end);
            self.experts.push(start..start + run.len());
        }
    }
}

/// Cuts each expert's rows into work items.
///
/// A core reads two distant strips of memory faster than one. So where reading is what takes the
/// time, items cover only the first half of the rows, and take the same rows of the second along.
pub(crate) struct Tiling<'k> {
    assignments: &'k Assignments,
    rows: usize,
    /// Where the second strip starts; `rows` if there is none.
    middle: usize,
    rows_per_item: usize,
    items_per_expert: usize,
    queues: &'k ThreadQueues,
}

impl<'k> Tiling<'k> {
    pub(crate) fn new(
        assignments: &'k Assignments,
        rows: usize,
        queues: &'k mut ThreadQueues,
    ) -> Self {
        let experts = assignments.experts.len();
        let wanted = queues.threads() * ITEMS_PER_THREAD;
        let has_many_tokens = assignments.experts.iter().any(|run| run.len() > FEW_TOKENS);
        let (middle, rows_per_item) = if has_many_tokens {
            // Many tokens are read again for each item, so those get long ones.
            let length = rows.div_ceil(wanted.div_ceil(experts));
            (rows, length.next_multiple_of(GROUP).min(LONGEST_ITEM))
        } else if experts * rows >= wanted * GROUP {
            (rows.div_ceil(2).next_multiple_of(GROUP).min(rows), GROUP)
        } else {
            (rows, GROUP)
        };
        let items_per_expert = middle.div_ceil(rows_per_item);
        queues.deal(experts * items_per_expert);
        Self {
            assignments,
            rows,
            middle,
            rows_per_item,
            items_per_expert,
            queues,
        }
    }

    #[inline]
    fn start_of(&self, item: usize) -> ExpertRow {
        let run = &self.assignments.experts[item / self.items_per_expert];
        ExpertRow {
            expert: self.assignments.all[run.start].expert,
            row: item % self.items_per_expert * self.rows_per_item,
        }
    }

    /// Where each strip is, when the first is at `start`.
    #[inline(always)]
    fn strips(&self, start: ExpertRow) -> [ExpertRow; 2] {
        let row = start.row + self.middle;
        [
            start,
            if row < self.rows {
                ExpertRow { row, ..start }
            } else {
                start
            },
        ]
    }

    /// Where this thread will begin.
    pub(crate) fn first_of(&self, member: &Member) -> Option<[ExpertRow; 2]> {
        let item = self.queues.dealt_to(member).next()?;
        Some(self.strips(self.start_of(item)))
    }

    /// Gives this thread's work to `work`.
    #[inline(always)]
    pub(crate) fn each_panel(&self, member: &Member, mut work: impl FnMut(&Panel)) {
        let own = self.queues.dealt_to(member);
        self.queues.each_item(
            member,
            #[inline(always)]
            |item| {
                let run = &self.assignments.experts[item / self.items_per_expert];
                let start = self.start_of(item);
                let end = self.middle.min(start.row + self.rows_per_item);
                let following = own.contains(&(item + 1)).then(|| self.start_of(item + 1));
                // Of nearly equal length, since a short one would pay as much for unpacking.
                let length = run.len().div_ceil(run.len().div_ceil(TILE_TOKENS));
                for first in run.clone().step_by(length) {
                    for row in (start.row..end).step_by(GROUP) {
                        let groups =
                            [row, row + self.middle].map(|row| row..self.rows.min(row + GROUP));
                        let next = ExpertRow {
                            row: row + GROUP,
                            ..start
                        };
                        let next = if next.row < end {
                            Some(next)
                        } else {
                            following
                        };
                        work(&Panel {
                            expert: start.expert,
                            first,
                            assignments: &self.assignments.all[first..run.end.min(first + length)],
                            groups: &groups[..if groups[1].is_empty() { 1 } else { 2 }],
                            next: next.map(|next| self.strips(next)),
                        });
                    }
                }
            },
        );
    }
}

/// A row of an expert.
#[derive(Clone, Copy)]
pub(crate) struct ExpertRow {
    pub expert: usize,
    pub row: usize,
}

/// A tile of one expert's assignments, and some of its rows.
pub(crate) struct Panel<'k> {
    pub expert: usize,
    /// The index of the first assignment.
    first: usize,
    pub assignments: &'k [Assignment],
    /// Up to a group of rows from each strip.
    pub groups: &'k [Range<usize>],
    /// Where each strip is likely to go on.
    pub next: Option<[ExpertRow; 2]>,
}

impl Panel<'_> {
    #[inline]
    pub(crate) fn indices(&self) -> Range<usize> {
        self.first..self.first + self.assignments.len()
    }

    #[inline]
    pub(crate) fn inputs(&self) -> impl Iterator<Item = usize> {
        self.assignments.iter().map(|assignment| assignment.input)
    }

    /// The room that its products take: each assignment's for one group, then for the other.
    #[inline]
    pub(crate) fn room<'t>(&self, tile: &'t mut [Products]) -> &'t mut [Products] {
        &mut tile[..self.groups.len() * self.assignments.len()]
    }

    /// Each group of rows, with its assignments' products.
    #[inline]
    pub(crate) fn by_group<'t>(
        &self,
        products: &'t mut [Products],
    ) -> impl Iterator<Item = (&Range<usize>, &'t mut [Products])> {
        self.groups
            .iter()
            .zip(products.chunks_mut(self.assignments.len()))
    }
}
