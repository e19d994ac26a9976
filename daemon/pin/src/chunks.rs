//! Cuts the experts' memory into chunks, the units of pinning, and picks the hottest.

use std::ops::Range;

/// Linux allows about 65,000 mappings, and a chunk can cost three.
const MOST_CHUNKS: usize = 16_384;
const SMALLEST_CHUNK: usize = 256 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// With fewer, chunks of huge pages would follow heat too coarsely.
const FEWEST_HUGE_CHUNKS: usize = 128;
/// Tensors closer than this have only padding between them.
const PADDING: usize = 64;
/// A pinned chunk gives way only to one that is this much hotter.
const HYSTERESIS: f32 = 1.25;

/// Cuts the tensors' memory into runs of whole pages, in address order.
///
/// A page that is shared with anything else is left out: the engine may copy its neighbour to a
/// GPU, and CUDA refuses a copy that is only partly registered.
pub(crate) fn cut(tensors: &[Range<usize>], page: usize) -> Vec<Range<usize>> {
    let total: usize = tensors.iter().map(Range::len).sum();
    let small = SMALLEST_CHUNK.next_multiple_of(page);
    let large = (total / MOST_CHUNKS).max(1).next_multiple_of(HUGE_PAGE);
    let mut chunks = Vec::new();
    for run in runs(tensors) {
        let (start, end) = (run.start.next_multiple_of(page), run.end / page * page);
        // A huge page is locked whole or split, so none may lie in two chunks. The small ones at
        // a run's ends fill what the large ones leave of a lease.
        let huge = Some(start.next_multiple_of(HUGE_PAGE)..end / HUGE_PAGE * HUGE_PAGE)
            .filter(|huge| !huge.is_empty() && total >= FEWEST_HUGE_CHUNKS * HUGE_PAGE)
            .unwrap_or(end..end);
        for (range, size) in [
            (start..huge.start, small),
            (huge.clone(), large),
            (huge.end..end, small),
        ] {
            chunks.extend(
                range
                    .clone()
                    .step_by(size)
                    .map(|start| start..range.end.min(start + size)),
            );
        }
    }
    chunks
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

/// The indices of the chunks that overlap `bytes`.
pub(crate) fn overlapping(chunks: &[Range<usize>], bytes: &Range<usize>) -> Range<usize> {
    chunks.partition_point(|chunk| chunk.end <= bytes.start)
        ..chunks.partition_point(|chunk| chunk.start < bytes.end)
}

/// Each chunk's mean heat per byte.
pub(crate) fn heat(
    chunks: &[Range<usize>],
    spans: impl Iterator<Item = (Range<usize>, f32)>,
) -> Vec<f32> {
    let mut heat = vec![0.0; chunks.len()];
    for (span, value) in spans {
        for index in overlapping(chunks, &span) {
            let chunk = &chunks[index];
            let shared = span.end.min(chunk.end) - span.start.max(chunk.start);
            heat[index] += value * shared as f32 / chunk.len() as f32;
        }
    }
    heat
}

/// The chunks to keep pinned within `budget` bytes, hottest first.
pub(crate) fn choose(
    chunks: &[Range<usize>],
    heat: &[f32],
    pinned: impl Fn(usize) -> bool,
    budget: u64,
) -> Vec<usize> {
    let rank = |index: usize| {
        if pinned(index) {
            heat[index] * HYSTERESIS + f32::MIN_POSITIVE
        } else {
            heat[index]
        }
    };
    let mut order: Vec<usize> = (0..chunks.len()).collect();
    order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    let mut left = budget;
    order.retain(|&index| {
        left.checked_sub(chunks[index].len() as u64)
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
        fn chunks_are_whole_pages_of_expert_memory_within_the_budget(
            layout in prop::collection::vec((prop_oneof![Just(0usize), 64..20_000usize], 1..3_000_000usize), 1..12),
            budget in 0..20_000_000u64,
        ) {
            let mut end = PAGE;
            let tensors: Vec<_> = layout.iter().map(|(gap, length)| { end += gap + length; end - length..end }).collect();
            let chunks = cut(&tensors, PAGE);
            prop_assert!(chunks.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for chunk in &chunks {
                prop_assert!(chunk.start % PAGE == 0 && chunk.end % PAGE == 0 && !chunk.is_empty());
                let inside: usize =
                    tensors.iter().map(|t| t.end.min(chunk.end).saturating_sub(t.start.max(chunk.start))).sum();
                prop_assert_eq!(inside, chunk.len());
            }
            let bytes = |ranges: &[Range<usize>]| ranges.iter().map(Range::len).sum::<usize>();
            prop_assert!(bytes(&tensors) - bytes(&chunks) < 2 * PAGE * tensors.len());

            let chosen = choose(&chunks, &vec![1.0; chunks.len()], |_| false, budget);
            let taken: u64 = chosen.iter().map(|&index| chunks[index].len() as u64).sum();
            prop_assert!(taken <= budget);
            prop_assert!(chosen.len() == chunks.len() || budget - taken < SMALLEST_CHUNK as u64);
        }
    }

    #[test]
    fn a_huge_model_stays_under_the_limit_on_mappings() {
        let tensors = [PAGE..300 << 30, 400 << 30..700 << 30];
        assert!(cut(&tensors, PAGE).len() <= MOST_CHUNKS + tensors.len());
    }

    #[test]
    fn a_large_models_chunks_keep_its_huge_pages_whole() {
        let tensors = [
            5000..200 << 20,
            (200 << 20) + 32..301 << 20,
            310 << 20..313 << 20,
        ];
        let (chunks, pages) = (cut(&tensors, PAGE), huge_pages(&tensors));
        assert_eq!((pages.len(), pages[0].start), (149 + 1, HUGE_PAGE));
        assert!(pages.iter().all(|page| chunks.contains(page)));
        let chosen = choose(&chunks, &vec![1.0; chunks.len()], |_| false, 3 << 20);
        let taken: usize = chosen.iter().map(|&index| chunks[index].len()).sum();
        assert!((3 << 20) - taken < SMALLEST_CHUNK);
    }

    #[test]
    fn a_pinned_chunk_gives_way_only_to_a_clearly_hotter_one() {
        let chunks = [0..PAGE, PAGE..2 * PAGE];
        assert_eq!(
            choose(&chunks, &[1.1, 1.0], |index| index == 1, PAGE as u64),
            [1]
        );
        assert_eq!(
            choose(&chunks, &[2.0, 1.0], |index| index == 1, PAGE as u64),
            [0]
        );
    }
}
