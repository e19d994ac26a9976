//! Lays one slot buffer's assignments out as the `ids` tensor of a `MUL_MAT_ID`.

/// A token's use of one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// Its row in the subgraph's output: `token * used + choice`.
    pub row: usize,
    /// Where the expert lies in the slot buffer.
    pub slot: usize,
}

/// The shape of an `ids` tensor: llama.cpp's `[n_expert_used, n_tokens]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RoutingShape {
    pub used: usize,
    pub tokens: usize,
}

impl RoutingShape {
    pub(crate) fn entries(self) -> usize {
        self.used * self.tokens
    }

    /// The shape of a tensor with a row of this width for each entry.
    pub(crate) fn of_rows(self, width: usize) -> [usize; 3] {
        [width, self.used, self.tokens]
    }
}

/// Assignments laid out as the ids of one graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExpertBatch {
    pub routing: RoutingShape,
    /// For each entry.
    pub slots: Vec<usize>,
    /// For each entry, its row in the subgraph's output; `None` for a padding slot.
    pub rows: Vec<Option<usize>>,
    /// Its tokens are the subgraph's, and not one for each assignment.
    pub keeps_tokens: bool,
}

impl ExpertBatch {
    /// Each assignment as a token of its own.
    pub(crate) fn list(assignments: &[Assignment]) -> Self {
        Self {
            routing: RoutingShape {
                used: 1,
                tokens: assignments.len(),
            },
            slots: assignments.iter().map(|it| it.slot).collect(),
            rows: assignments.iter().map(|it| Some(it.row)).collect(),
            keeps_tokens: false,
        }
    }

    /// Assignments, sorted by slot, in as many columns as leaves no slot twice in a row. CUDA sorts
    /// a list one entry at a time, but these counts of columns a warp at a time, and it launches
    /// blocks by the count of rows. At most the last entry is padding, in `spare`.
    fn packed(assignments: &[Assignment], spare: usize, capacity: usize) -> Self {
        let of_each = assignments.chunk_by(|a, b| a.slot == b.slot);
        let (count, busiest) = (
            assignments.len(),
            of_each.map(<[_]>::len).max().unwrap_or(0),
        );
        let shapes = [16, 10, 8, 6, 4, 2].map(|used| RoutingShape {
            used,
            tokens: count.div_ceil(used),
        });
        let fits =
            |it: &RoutingShape| it.entries() <= capacity.min(count + 1) && it.tokens >= busiest;
        let Some(routing) = shapes.into_iter().find(fits) else {
            return Self::list(assignments);
        };
        let entries = (0..routing.entries()).map(|entry| {
            assignments.get(entry % routing.used * routing.tokens + entry / routing.used)
        });
        Self {
            routing,
            slots: entries
                .clone()
                .map(|it| it.map_or(spare, |it| it.slot))
                .collect(),
            rows: entries.map(|it| it.map(|it| it.row)).collect(),
            keeps_tokens: false,
        }
    }

    /// The subgraph's tokens, with no more columns than the busiest of them needs.
    pub(crate) fn compact(
        assignments: &[Assignment],
        full: RoutingShape,
        buffer_slots: usize,
    ) -> Option<Self> {
        let mut counts = vec![0; full.tokens];
        let mut places = Vec::with_capacity(assignments.len());
        for assignment in assignments {
            let token = assignment.row / full.used;
            places.push((token, counts[token]));
            counts[token] += 1;
        }
        let routing = RoutingShape {
            used: counts.into_iter().max()?,
            tokens: full.tokens,
        };
        let entries = places
            .into_iter()
            .map(|(token, column)| token * routing.used + column);
        Self::padded(
            entries.zip(assignments.iter().copied()),
            routing,
            buffer_slots,
        )
    }

    /// Empty entries get padding slots, which no assignment uses and whose results are overwritten or
    /// ignored. GPU kernels need a token's ids to differ. `None` if there are too few such slots.
    fn padded(
        entries: impl Iterator<Item = (usize, Assignment)>,
        routing: RoutingShape,
        buffer_slots: usize,
    ) -> Option<Self> {
        let (mut slots, mut rows) = (
            vec![usize::MAX; routing.entries()],
            vec![None; routing.entries()],
        );
        for (entry, assignment) in entries {
            (slots[entry], rows[entry]) = (assignment.slot, Some(assignment.row));
        }
        if rows.contains(&None) {
            let unused: Vec<usize> = (0..buffer_slots)
                .filter(|slot| !slots.contains(slot))
                .take(routing.used)
                .collect();
            for token in slots.chunks_mut(routing.used) {
                let mut unused = unused.iter();
                for slot in token.iter_mut().filter(|slot| **slot == usize::MAX) {
                    *slot = *unused.next()?;
                }
            }
        }
        Some(Self {
            routing,
            slots,
            rows,
            keeps_tokens: true,
        })
    }
}

/// Experts that a prefill brings into one small slot buffer together.
#[derive(Debug, Default)]
pub(crate) struct Group {
    /// For each of that buffer's first slots, the slot that it is filled from.
    pub sources: Vec<usize>,
    /// Sorted by their slots in that buffer.
    assignments: Vec<Assignment>,
}

impl Group {
    /// They pad with the slot after the group's last.
    pub(crate) fn batches(&self, capacity: usize) -> impl Iterator<Item = ExpertBatch> {
        (self.assignments.chunks(capacity))
            .map(move |part| ExpertBatch::packed(part, self.sources.len(), capacity))
    }
}

/// Groups of at most `experts`, and of at most `capacity` assignments unless one expert has more.
/// The busiest come first, so a group's experts have about as many tokens each.
pub(crate) fn groups(
    mut assignments: Vec<Assignment>,
    experts: usize,
    capacity: usize,
) -> Vec<Group> {
    assignments.sort_by_key(|assignment| assignment.slot);
    let mut of_each = Vec::from_iter(assignments.chunk_by(|a, b| a.slot == b.slot));
    of_each.sort_by_key(|uses| std::cmp::Reverse(uses.len()));
    let mut groups: Vec<Group> = Vec::new();
    for uses in of_each {
        let is_full = |it: &Group| {
            it.sources.len() == experts || it.assignments.len() + uses.len() > capacity
        };
        if groups.last().is_none_or(is_full) {
            groups.push(Group::default());
        }
        let group = groups.last_mut().expect("one was pushed");
        let slot = group.sources.len();
        group.sources.push(uses[0].slot);
        group
            .assignments
            .extend(uses.iter().map(|&it| Assignment { slot, ..it }));
    }
    groups
}

/// Sorts assignments by expert and cuts them into groups of at most `capacity`. Those of one expert
/// stay together where they can, since kernels are chosen by their number.
pub(crate) fn split(
    assignments: &mut [Assignment],
    capacity: usize,
) -> impl Iterator<Item = &[Assignment]> {
    assignments.sort_by_key(|assignment| assignment.slot);
    let mut rest = &*assignments;
    std::iter::from_fn(move || {
        let between_experts = || (1..=capacity).rfind(|&cut| rest[cut - 1].slot != rest[cut].slot);
        let cut = if rest.len() <= capacity {
            rest.len()
        } else {
            between_experts().unwrap_or(capacity)
        };
        let group;
        (group, rest) = rest.split_at(cut);
        Some(group).filter(|group| !group.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn assignments(list: &[(usize, usize)]) -> Vec<Assignment> {
        list.iter()
            .map(|&(row, slot)| Assignment { row, slot })
            .collect()
    }

    #[test]
    fn padding_slots_differ_within_a_token_and_from_every_real_slot() {
        let (assigned, full) = (
            assignments(&[(1, 0), (3, 2), (5, 0)]),
            RoutingShape { used: 3, tokens: 2 },
        );
        assert_eq!(ExpertBatch::compact(&assigned[..1], full, 1), None);
        let batch = ExpertBatch::compact(&assigned, full, 3).unwrap();
        assert_eq!(
            (batch.routing, batch.slots),
            (RoutingShape { used: 2, tokens: 2 }, vec![0, 1, 2, 0])
        );
        assert_eq!(batch.rows, [Some(1), None, Some(3), Some(5)]);
    }

    #[test]
    fn groups_hold_every_assignment_once_and_no_slot_twice_in_a_row() {
        let (mut random, mut padded) = (SmallRng::seed_from_u64(3), 0);
        for _ in 0..300 {
            let (experts, capacity) = (random.random_range(1..20), random.random_range(1..400));
            let slot = |row| Assignment {
                row,
                slot: random.random_range(0..8) * random.random_range(0..8),
            };
            let all = Vec::from_iter((0..500).map(slot));
            let mut found = Vec::new();
            for group in groups(all.clone(), experts, capacity) {
                assert!(group.sources.len() <= experts);
                for ExpertBatch {
                    routing,
                    slots,
                    rows,
                    ..
                } in group.batches(capacity)
                {
                    assert!(
                        routing.entries() <= capacity && !rows[..rows.len() - 1].contains(&None)
                    );
                    for token in slots.chunks(routing.used) {
                        assert_eq!(BTreeSet::from_iter(token).len(), token.len());
                    }
                    for (slot, row) in slots.into_iter().zip(rows) {
                        assert_eq!(row.is_none(), slot == group.sources.len());
                        padded += usize::from(row.is_none());
                        found.extend(row.map(|row| (row, group.sources[slot])));
                    }
                }
            }
            found.sort_unstable();
            assert_eq!(assignments(&found), all);
        }
        assert!(padded > 100);
    }

    #[test]
    fn an_expert_is_split_only_if_it_fills_more_than_one_group() {
        let mut assigned = assignments(&[
            (0, 1),
            (1, 0),
            (2, 1),
            (3, 0),
            (4, 2),
            (5, 2),
            (6, 2),
            (7, 2),
        ]);
        let slots: Vec<Vec<usize>> = split(&mut assigned, 3)
            .map(|group| group.iter().map(|assignment| assignment.slot).collect())
            .collect();
        assert_eq!(slots, [vec![0, 0], vec![1, 1], vec![2, 2, 2], vec![2]]);
    }
}
