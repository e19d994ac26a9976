//! Cuts a row of items into one contiguous run for each lane.
//!
//! `share(lane, run)` is how full the lane would be with that run, where 1 is its budget. It must
//! not fall as a run grows. A lane may stay empty, and is then not asked.

use std::ops::Range;

use crate::Strategy;

pub type Run = Range<usize>;

/// Sums over any run of a row, each in constant time.
pub struct Sums(Vec<u64>);

impl Sums {
    pub fn new(row: impl IntoIterator<Item = u64>) -> Self {
        let running = row.into_iter().scan(0, |sum, bytes| {
            *sum += bytes;
            Some(*sum)
        });
        Self([0].into_iter().chain(running).collect())
    }

    pub fn of(&self, run: &Run) -> u64 {
        self.0[run.end] - self.0[run.start]
    }
}

pub fn share(bytes: u64, budget: u64) -> f64 {
    // Half a byte keeps the shares of an empty budget finite, and above 1.
    bytes as f64 / (budget as f64).max(0.5)
}

/// The first number in `range` at which `holds` is true, else the range's end. `holds` must be
/// true for every number after that one too.
pub fn first_where(mut range: Range<u64>, mut holds: impl FnMut(u64) -> bool) -> u64 {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if holds(middle) {
            range.end = middle;
        } else {
            range.start = middle + 1;
        }
    }
    range.end
}

/// The lowest share that is `enough`, to the last bit: positive floats sort like their bits.
pub fn lowest_share(mut enough: impl FnMut(f64) -> bool) -> f64 {
    let finite = 0..f64::INFINITY.to_bits();
    f64::from_bits(first_where(finite, |bits| enough(f64::from_bits(bits))))
}

/// A cut within every budget, if there is any.
pub fn cut(
    items: Run,
    lanes: usize,
    strategy: Strategy,
    share: &impl Fn(usize, &Run) -> f64,
) -> Option<Vec<Run>> {
    let filled = fill(items.clone(), 0..lanes, 1.0, share)?;
    Some(match strategy {
        Strategy::Fill => filled,
        Strategy::Balanced => balance(items, 0..lanes, share),
    })
}

/// Gives each lane in turn all that it takes up to `limit`. Where that fails, every cut does.
fn fill(
    mut items: Run,
    lanes: Range<usize>,
    limit: f64,
    share: &impl Fn(usize, &Run) -> f64,
) -> Option<Vec<Run>> {
    let mut runs = Vec::with_capacity(lanes.len());
    for lane in lanes {
        let start = items.start;
        let too_many = |last| share(lane, &(start..last as usize + 1)) > limit;
        items.start = first_where(start as u64..items.end as u64, too_many) as usize;
        runs.push(start..items.start);
    }
    items.is_empty().then_some(runs)
}

/// The cut whose fullest lane is the least full, even if that passes its budget.
pub fn balance(items: Run, lanes: Range<usize>, share: &impl Fn(usize, &Run) -> f64) -> Vec<Run> {
    if items.is_empty() || lanes.len() <= 1 {
        return vec![items; lanes.len()];
    }
    let fill_to = |limit| fill(items.clone(), lanes.clone(), limit, share);
    let runs = fill_to(lowest_share(|limit| fill_to(limit).is_some()))
        .expect("the first lane takes every item when it has no limit");
    // Filling leaves the last lanes short, so even out both sides of the fullest one.
    let (lane, run) = fullest(lanes.clone().zip(runs), share).expect("some lane has an item");
    let mut runs = balance(items.start..run.start, lanes.start..lane, share);
    runs.push(run.clone());
    runs.extend(balance(run.end..items.end, lane + 1..lanes.end, share));
    runs
}

/// The first of several that are equally full.
pub fn fullest(
    runs: impl Iterator<Item = (usize, Run)>,
    share: &impl Fn(usize, &Run) -> f64,
) -> Option<(usize, Run)> {
    runs.filter(|(_, run)| !run.is_empty())
        .min_by(|a, b| share(b.0, &b.1).total_cmp(&share(a.0, &a.1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_items_differ_by_at_most_one_between_equal_lanes() {
        for items in 0..60 {
            let runs = balance(0..items, 0..5, &|_, run: &Run| run.len() as f64);
            let lengths = || runs.iter().map(ExactSizeIterator::len);
            assert_eq!(lengths().sum::<usize>(), items);
            assert!(lengths().max().unwrap() - lengths().min().unwrap() <= 1);
        }
    }
}
