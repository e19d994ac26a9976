//! Cuts a row of items into one contiguous run for each bin, which stands for a device.
//!
//! `fullness(bin, run)` is how full the bin would be with that run, where 1 is its budget. It must
//! not fall as a run grows. A bin may stay empty, and is then not asked.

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

pub fn fullness(bytes: u64, budget: u64) -> f64 {
    // Half a byte keeps the fullness of an empty budget finite, and above 1.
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

/// The lowest fullness that is `enough`, to the last bit: positive floats sort like their bits.
pub fn lowest_fullness(mut enough: impl FnMut(f64) -> bool) -> f64 {
    let finite = 0..f64::INFINITY.to_bits();
    f64::from_bits(first_where(finite, |bits| enough(f64::from_bits(bits))))
}

/// A cut within every budget, if there is any.
pub fn cut(
    items: Run,
    bins: usize,
    strategy: Strategy,
    fullness: &impl Fn(usize, &Run) -> f64,
) -> Option<Vec<Run>> {
    let filled = fill(items.clone(), 0..bins, 1.0, fullness)?;
    Some(match strategy {
        Strategy::Fill => filled,
        Strategy::Balanced => balance(items, 0..bins, fullness),
    })
}

/// Gives each bin in turn all that it takes up to `limit`. Where that fails, every cut does.
fn fill(
    mut items: Run,
    bins: Range<usize>,
    limit: f64,
    fullness: &impl Fn(usize, &Run) -> f64,
) -> Option<Vec<Run>> {
    let mut runs = Vec::with_capacity(bins.len());
    for bin in bins {
        let start = items.start;
        let too_many = |last| fullness(bin, &(start..last as usize + 1)) > limit;
        items.start = first_where(start as u64..items.end as u64, too_many) as usize;
        runs.push(start..items.start);
    }
    items.is_empty().then_some(runs)
}

/// The cut whose fullest bin is the least full, even if that exceeds its budget.
pub fn balance(items: Run, bins: Range<usize>, fullness: &impl Fn(usize, &Run) -> f64) -> Vec<Run> {
    if items.is_empty() || bins.len() <= 1 {
        return vec![items; bins.len()];
    }
    let fill_to = |limit| fill(items.clone(), bins.clone(), limit, fullness);
    let runs = fill_to(lowest_fullness(|limit| fill_to(limit).is_some()))
        .expect("the first lane takes every item when it has no limit");
    // Filling leaves the last bins short, so even out both sides of the fullest one.
    let (bin, run) = fullest(bins.clone().zip(runs), fullness).expect("some lane has an item");
    let mut runs = balance(items.start..run.start, bins.start..bin, fullness);
    runs.push(run.clone());
    runs.extend(balance(run.end..items.end, bin + 1..bins.end, fullness));
    runs
}

/// The first of several that are equally full.
pub fn fullest(
    runs: impl Iterator<Item = (usize, Run)>,
    fullness: &impl Fn(usize, &Run) -> f64,
) -> Option<(usize, Run)> {
    runs.filter(|(_, run)| !run.is_empty())
        .min_by(|a, b| fullness(b.0, &b.1).total_cmp(&fullness(a.0, &a.1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_items_differ_by_at_most_one_between_equal_bins() {
        for items in 0..60 {
            let runs = balance(0..items, 0..5, &|_, run: &Run| run.len() as f64);
            let lengths = || runs.iter().map(ExactSizeIterator::len);
            assert_eq!(lengths().sum::<usize>(), items);
            assert!(lengths().max().unwrap() - lengths().min().unwrap() <= 1);
        }
    }
}
