//! One bank's share of a region's work, and the shapes in which a device is given it.

/// A token's use of one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    /// Its row in the region's output: `token * used + choice`.
    pub row: usize,
    /// Where the expert lies in the bank.
    pub slot: usize,
}

/// The size of a region's list of ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grid {
    pub used: usize,
    pub tokens: usize,
}

impl Grid {
    pub(crate) fn cells(self) -> usize {
        self.used * self.tokens
    }
}

/// Pairs laid out as the ids of one graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Job {
    pub grid: Grid,
    /// For each cell.
    pub slots: Vec<usize>,
    /// For each cell, its row in the region's output; `None` where a slot only stands in.
    pub rows: Vec<Option<usize>>,
    /// Its tokens are the region's, and not one for each pair.
    pub keeps_tokens: bool,
}

impl Job {
    /// Each pair as a token of its own.
    pub(crate) fn list(pairs: &[Pair]) -> Self {
        Self {
            grid: Grid {
                used: 1,
                tokens: pairs.len(),
            },
            slots: pairs.iter().map(|pair| pair.slot).collect(),
            rows: pairs.iter().map(|pair| Some(pair.row)).collect(),
            keeps_tokens: false,
        }
    }

    /// Each pair in its own cell of the region's grid, so that the result is the region's output.
    pub(crate) fn in_place(pairs: &[Pair], region: Grid, bank_slots: usize) -> Option<Self> {
        Self::fill(
            pairs.iter().map(|&pair| (pair.row, pair)),
            region,
            bank_slots,
        )
    }

    /// The region's tokens, with no more columns than the busiest of them needs.
    pub(crate) fn narrow(pairs: &[Pair], region: Grid, bank_slots: usize) -> Option<Self> {
        let mut counts = vec![0; region.tokens];
        let mut places = Vec::with_capacity(pairs.len());
        for pair in pairs {
            let token = pair.row / region.used;
            places.push((token, counts[token]));
            counts[token] += 1;
        }
        let grid = Grid {
            used: counts.into_iter().max()?,
            tokens: region.tokens,
        };
        let cells = places
            .into_iter()
            .map(|(token, column)| token * grid.used + column);
        Self::fill(cells.zip(pairs.iter().copied()), grid, bank_slots)
    }

    /// Empty cells get slots that no pair uses, whose results are overwritten or ignored. GPU
    /// kernels need a token's ids to differ. `None` if the bank has too few such slots.
    fn fill(
        cells: impl Iterator<Item = (usize, Pair)>,
        grid: Grid,
        bank_slots: usize,
    ) -> Option<Self> {
        let (mut slots, mut rows) = (vec![usize::MAX; grid.cells()], vec![None; grid.cells()]);
        for (cell, pair) in cells {
            (slots[cell], rows[cell]) = (pair.slot, Some(pair.row));
        }
        if rows.contains(&None) {
            let unused: Vec<usize> = (0..bank_slots)
                .filter(|slot| !slots.contains(slot))
                .take(grid.used)
                .collect();
            for token in slots.chunks_mut(grid.used) {
                let mut unused = unused.iter();
                for slot in token.iter_mut().filter(|slot| **slot == usize::MAX) {
                    *slot = *unused.next()?;
                }
            }
        }
        Some(Self {
            grid,
            slots,
            rows,
            keeps_tokens: true,
        })
    }
}

/// Sorts pairs by expert and cuts them into rounds of at most `capacity`. An expert's pairs stay
/// together where they can, since kernels are chosen by their number.
pub(crate) fn rounds(pairs: &mut [Pair], capacity: usize) -> impl Iterator<Item = &[Pair]> {
    pairs.sort_by_key(|pair| pair.slot);
    let mut rest = &*pairs;
    std::iter::from_fn(move || {
        let between_experts = || (1..=capacity).rfind(|&cut| rest[cut - 1].slot != rest[cut].slot);
        let cut = if rest.len() <= capacity {
            rest.len()
        } else {
            between_experts().unwrap_or(capacity)
        };
        let round;
        (round, rest) = rest.split_at(cut);
        Some(round).filter(|round| !round.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(list: &[(usize, usize)]) -> Vec<Pair> {
        list.iter().map(|&(row, slot)| Pair { row, slot }).collect()
    }

    #[test]
    fn stand_ins_differ_within_a_token_and_from_every_real_slot() {
        let (share, region) = (
            pairs(&[(1, 0), (3, 2), (5, 0)]),
            Grid { used: 3, tokens: 2 },
        );
        let job = Job::in_place(&share, region, 5).unwrap();
        assert_eq!(job.slots, [1, 0, 3, 2, 1, 0]);
        assert_eq!(job.rows, [None, Some(1), None, Some(3), None, Some(5)]);
        assert_eq!(Job::in_place(&share, region, 3), None);

        let job = Job::narrow(&share, region, 3).unwrap();
        assert_eq!(
            (job.grid, job.slots),
            (Grid { used: 2, tokens: 2 }, vec![0, 1, 2, 0])
        );
        assert_eq!(job.rows, [Some(1), None, Some(3), Some(5)]);
    }

    #[test]
    fn rounds_split_an_expert_only_if_it_fills_more_than_one() {
        let mut share = pairs(&[
            (0, 1),
            (1, 0),
            (2, 1),
            (3, 0),
            (4, 2),
            (5, 2),
            (6, 2),
            (7, 2),
        ]);
        let slots: Vec<Vec<usize>> = rounds(&mut share, 3)
            .map(|round| round.iter().map(|pair| pair.slot).collect())
            .collect();
        assert_eq!(slots, [vec![0, 0], vec![1, 1], vec![2, 2, 2], vec![2]]);
    }
}
