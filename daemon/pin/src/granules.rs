//! The units in which experts are pinned, and which of them deserve it.

use std::ops::Range;

/// Linux allows about 65,000 mappings, and a granule can cost three.
const MOST_GRANULES: usize = 16_384;
const SMALLEST_GRANULE: usize = 256 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// With fewer, granules of huge pages would follow heat too coarsely.
const FEWEST_HUGE_GRANULES: usize = 128;
/// Tensors closer than this have only padding between them.
const PADDING: usize = 64;
/// A pinned granule gives way only to one that is this much hotter.
const LOYALTY: f32 = 1.25;

/// Cuts the tensors' memory into runs of whole pages, in address order.
///
/// A page that is shared with anything else is left out: the engine may copy its neighbour to a
/// GPU, and CUDA refuses a copy that is only partly registered.
pub(crate) fn cut(tensors: &[Range<usize>], page: usize) -> Vec<Range<usize>> {
    let total: usize = tensors.iter().map(Range::len).sum();
    let small = SMALLEST_GRANULE.next_multiple_of(page);
    let large = (total / MOST_GRANULES).max(1).next_multiple_of(HUGE_PAGE);
    let mut granules = Vec::new();
    for run in runs(tensors) {
        let (start, end) = (run.start.next_multiple_of(page), run.end / page * page);
        // A huge page is locked whole or split, so none may lie in two granules. The small ones at
        // a run's ends fill what the large ones leave of a lease.
        let huge = Some(start.next_multiple_of(HUGE_PAGE)..end / HUGE_PAGE * HUGE_PAGE)
            .filter(|huge| !huge.is_empty() && total >= FEWEST_HUGE_GRANULES * HUGE_PAGE)
            .unwrap_or(end..end);
        for (part, size) in [
            (start..huge.start, small),
            (huge.clone(), large),
            (huge.end..end, small),
        ] {
            granules.extend(
                part.clone()
                    .step_by(size)
                    .map(|start| start..part.end.min(start + size)),
            );
        }
    }
    granules
}

/// The huge pages that these tensors fill, in address order.
pub(crate) fn huge_pages(tensors: &[Range<usize>]) -> Vec<Range<usize>> {
    let within = |run: Range<usize>| run.start.div_ceil(HUGE_PAGE)..run.end / HUGE_PAGE;
    let numbers = runs(tensors).into_iter().flat_map(within);
    numbers
        .map(|number| number * HUGE_PAGE..(number + 1) * HUGE_PAGE)
        .collect()
}

/// Joins the tensors that adjoin.
fn runs(tensors: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut runs = tensors.to_vec();
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let adjoins = next.start < run.end + PADDING;
        if adjoins {
            run.end = run.end.max(next.end);
        }
        adjoins
    });
    runs
}

/// The indices of the granules that overlap `bytes`.
pub(crate) fn overlapping(granules: &[Range<usize>], bytes: &Range<usize>) -> Range<usize> {
    granules.partition_point(|granule| granule.end <= bytes.start)
        ..granules.partition_point(|granule| granule.start < bytes.end)
}

/// Each granule's mean heat per byte.
pub(crate) fn heat(
    granules: &[Range<usize>],
    spans: impl Iterator<Item = (Range<usize>, f32)>,
) -> Vec<f32> {
    let mut heat = vec![0.0; granules.len()];
    for (span, value) in spans {
        for index in overlapping(granules, &span) {
            let granule = &granules[index];
            let shared = span.end.min(granule.end) - span.start.max(granule.start);
            heat[index] += value * shared as f32 / granule.len() as f32;
        }
    }
    heat
}

/// The granules to keep pinned within `budget` bytes, hottest first.
pub(crate) fn choose(
    granules: &[Range<usize>],
    heat: &[f32],
    pinned: impl Fn(usize) -> bool,
    budget: u64,
) -> Vec<usize> {
    let rank = |index: usize| {
        if pinned(index) {
            heat[index] * LOYALTY + f32::MIN_POSITIVE
        } else {
            heat[index]
        }
    };
    let mut order: Vec<usize> = (0..granules.len()).collect();
    order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    let mut left = budget;
    order.retain(|&index| {
        left.checked_sub(granules[index].len() as u64)
            .map(|rest| left = rest)
            .is_some()
    });
    order
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGE: usize = 4096;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn granules_are_whole_pages_of_expert_memory_within_the_budget(
            layout in prop::collection::vec((prop_oneof![Just(0usize), 64..20_000usize], 1..3_000_000usize), 1..12),
            budget in 0..20_000_000u64,
        ) {
            let mut end = PAGE;
            let tensors: Vec<_> = layout.iter().map(|(gap, length)| { end += gap + length; end - length..end }).collect();
            let granules = cut(&tensors, PAGE);
            prop_assert!(granules.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for granule in &granules {
                prop_assert!(granule.start % PAGE == 0 && granule.end % PAGE == 0 && !granule.is_empty());
                let inside: usize =
                    tensors.iter().map(|t| t.end.min(granule.end).saturating_sub(t.start.max(granule.start))).sum();
                prop_assert_eq!(inside, granule.len());
            }
            let bytes = |ranges: &[Range<usize>]| ranges.iter().map(Range::len).sum::<usize>();
            prop_assert!(bytes(&tensors) - bytes(&granules) < 2 * PAGE * tensors.len());

            let chosen = choose(&granules, &vec![1.0; granules.len()], |_| false, budget);
            let taken: u64 = chosen.iter().map(|&index| granules[index].len() as u64).sum();
            prop_assert!(taken <= budget);
            prop_assert!(chosen.len() == granules.len() || budget - taken < SMALLEST_GRANULE as u64);
        }
    }

    #[test]
    fn a_huge_model_stays_under_the_limit_on_mappings() {
        let tensors = [PAGE..300 << 30, 400 << 30..700 << 30];
        assert!(cut(&tensors, PAGE).len() <= MOST_GRANULES + tensors.len());
    }

    #[test]
    fn a_large_models_granules_keep_its_huge_pages_whole() {
        let tensors = [
            5000..200 << 20,
            (200 << 20) + 32..301 << 20,
            310 << 20..313 << 20,
        ];
        let (granules, pages) = (cut(&tensors, PAGE), huge_pages(&tensors));
        assert_eq!((pages.len(), pages[0].start), (149 + 1, HUGE_PAGE));
        assert!(pages.iter().all(|page| granules.contains(page)));
        let chosen = choose(&granules, &vec![1.0; granules.len()], |_| false, 3 << 20);
        let taken: usize = chosen.iter().map(|&index| granules[index].len()).sum();
        assert!((3 << 20) - taken < SMALLEST_GRANULE);
    }

    #[test]
    fn a_pinned_granule_gives_way_only_to_a_clearly_hotter_one() {
        let granules = [0..PAGE, PAGE..2 * PAGE];
        assert_eq!(
            choose(&granules, &[1.1, 1.0], |index| index == 1, PAGE as u64),
            [1]
        );
        assert_eq!(
            choose(&granules, &[2.0, 1.0], |index| index == 1, PAGE as u64),
            [0]
        );
    }
}
