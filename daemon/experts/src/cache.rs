//! The hot cache's policy: which expert each slot holds. It moves no byte itself.

/// One upload is earned by this many uses, which keeps uploads a small part of memory traffic.
const USES_PER_UPLOAD: f32 = 56.0;
/// Uploads that can be saved up, as during a long prompt.
const MAX_CREDIT: f32 = 256.0;
/// Their slots serve nobody meanwhile.
const MAX_IN_FLIGHT: usize = 16;
/// An expert must be this much hotter than the one that it replaces, and by a margin, given as a
/// fraction of the mean score.
const CLEARLY_HOTTER: f32 = 1.1;
const MARGIN: f32 = 0.1;
/// How much less a slot is preferred when it is not on the dense device of the expert's layer.
const REMOTE_PENALTY: f32 = 1.25;

/// The slots of one hot slot buffer, which several layers share.
#[derive(Clone, Debug, Default)]
pub struct CachePool {
    pub slots: usize,
    pub layers: Vec<usize>,
    /// Those of `layers` whose dense device is this one.
    pub local_layers: Vec<usize>,
}

/// An upload to be made. Experts are numbered over all layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upload {
    pub expert: usize,
    pub pool: usize,
    pub slot: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Residence {
    Absent,
    Arriving,
    Present { pool: usize, slot: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SlotState {
    Free,
    Filling,
    Holds(usize),
}

#[derive(Debug)]
pub struct ExpertCache {
    /// In each layer.
    experts: usize,
    /// For each layer, its pools and whether each is on its dense device; those come first.
    pools_of: Vec<Vec<(usize, bool)>>,
    slots: Vec<Vec<SlotState>>,
    residences: Vec<Residence>,
    credit: f32,
    in_flight: usize,
}

impl ExpertCache {
    pub fn new(pools: &[CachePool], layers: usize, experts: usize) -> Self {
        let pools_of = |layer: usize| {
            let serving = pools
                .iter()
                .enumerate()
                .filter(|(_, pool)| pool.layers.contains(&layer));
            let mut serving: Vec<_> = serving
                .map(|(index, pool)| (index, pool.local_layers.contains(&layer)))
                .collect();
            serving.sort_by_key(|&(_, is_local)| !is_local);
            serving
        };
        Self {
            experts,
            pools_of: (0..layers).map(pools_of).collect(),
            slots: pools
                .iter()
                .map(|pool| vec![SlotState::Free; pool.slots])
                .collect(),
            residences: vec![Residence::Absent; layers * experts],
            credit: 0.0,
            in_flight: 0,
        }
    }

    /// The pool and slot of an expert that is wholly there.
    pub fn find(&self, expert: usize) -> Option<(usize, usize)> {
        match self.residences[expert] {
            Residence::Present { pool, slot } => Some((pool, slot)),
            Residence::Absent | Residence::Arriving => None,
        }
    }

    /// The uploads that fill an empty cache: hottest first, and among equals each layer in turn.
    pub fn fill(&mut self, scores: &[f32]) -> Vec<Upload> {
        let mut order: Vec<usize> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| {
            scores[b]
                .total_cmp(&scores[a])
                .then((a % self.experts).cmp(&(b % self.experts)))
        });
        let mut taken = vec![0; self.slots.len()];
        let mut uploads = Vec::new();
        for expert in order {
            // The emptiest, so that a layer's experts are spread and its devices work side by side.
            let fullness = |pool: usize| taken[pool] as f32 / self.slots[pool].len() as f32;
            let open = self.pools_of[expert / self.experts]
                .iter()
                .filter(|(pool, _)| taken[*pool] < self.slots[*pool].len());
            if let Some(&(pool, _)) =
                open.min_by(|a, b| b.1.cmp(&a.1).then(fullness(a.0).total_cmp(&fullness(b.0))))
            {
                uploads.push(self.begin(Upload {
                    expert,
                    pool,
                    slot: taken[pool],
                }));
                taken[pool] += 1;
            }
        }
        uploads
    }

    /// The uploads to start after a step with this many uses. The experts that they replace are
    /// gone from now on, so no graph may be running.
    pub fn replace(&mut self, scores: &[f32], uses: u64) -> Vec<Upload> {
        self.credit = (self.credit + uses as f32 / USES_PER_UPLOAD).min(MAX_CREDIT);
        let allowed = (self.credit as usize).min(MAX_IN_FLIGHT.saturating_sub(self.in_flight));
        if allowed == 0 || self.slots.is_empty() {
            return Vec::new();
        }
        let margin = MARGIN * scores.iter().sum::<f32>() / scores.len() as f32;
        // For each pool, its coldest slots with the score that takes each, coldest last.
        let mut victims: Vec<Vec<(f32, usize)>> = (self.slots.iter())
            .map(|slots| {
                let open = slots
                    .iter()
                    .enumerate()
                    .filter_map(|(index, slot)| match slot {
                        SlotState::Free => Some((0.0, index)),
                        SlotState::Filling => None,
                        SlotState::Holds(expert) => {
                            Some((scores[*expert] * CLEARLY_HOTTER + margin, index))
                        }
                    });
                lowest(open.collect(), allowed)
            })
            .collect();
        let best_pool = |expert: usize, victims: &[Vec<(f32, usize)>], pools: &[(usize, bool)]| {
            let beaten = pools.iter().filter_map(|&(pool, is_local)| {
                let threshold = victims[pool]
                    .last()
                    .filter(|(threshold, _)| *threshold < scores[expert])?
                    .0;
                Some((
                    if is_local {
                        threshold
                    } else {
                        threshold * REMOTE_PENALTY
                    },
                    pool,
                ))
            });
            beaten
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map(|(_, pool)| pool)
        };
        let candidates = (0..scores.len()).filter(|&expert| {
            self.residences[expert] == Residence::Absent
                && best_pool(expert, &victims, &self.pools_of[expert / self.experts]).is_some()
        });
        let candidates = lowest(
            candidates.map(|expert| (-scores[expert], expert)).collect(),
            allowed,
        );

        let mut uploads = Vec::new();
        for (_, expert) in candidates.into_iter().rev() {
            if let Some(pool) = best_pool(expert, &victims, &self.pools_of[expert / self.experts])
                && let Some((_, slot)) = victims[pool].pop()
            {
                uploads.push(self.begin(Upload { expert, pool, slot }));
            }
        }
        self.credit -= uploads.len() as f32;
        uploads
    }

    fn begin(&mut self, upload: Upload) -> Upload {
        if let SlotState::Holds(evicted) = std::mem::replace(
            &mut self.slots[upload.pool][upload.slot],
            SlotState::Filling,
        ) {
            self.residences[evicted] = Residence::Absent;
        }
        self.residences[upload.expert] = Residence::Arriving;
        self.in_flight += 1;
        upload
    }

    /// Ends an upload. Only a whole one puts its slot into use.
    pub fn finish(&mut self, Upload { expert, pool, slot }: Upload, is_whole: bool) {
        self.in_flight -= 1;
        (self.slots[pool][slot], self.residences[expert]) = if is_whole {
            (SlotState::Holds(expert), Residence::Present { pool, slot })
        } else {
            (SlotState::Free, Residence::Absent)
        };
    }
}

/// The `count` entries with the lowest keys, lowest last.
fn lowest(mut entries: Vec<(f32, usize)>, count: usize) -> Vec<(f32, usize)> {
    let order = |a: &(f32, usize), b: &(f32, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
    if entries.len() > count {
        entries.select_nth_unstable_by(count, order);
        entries.truncate(count);
    }
    entries.sort_by(|a, b| order(b, a));
    entries
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn filled(pools: &[CachePool], layers: usize, scores: &[f32]) -> ExpertCache {
        let mut cache = ExpertCache::new(pools, layers, scores.len() / layers);
        cache
            .fill(scores)
            .into_iter()
            .for_each(|upload| cache.finish(upload, true));
        cache
    }

    fn pool(slots: usize, layers: &[usize], local_layers: &[usize]) -> CachePool {
        CachePool {
            slots,
            layers: layers.to_vec(),
            local_layers: local_layers.to_vec(),
        }
    }

    #[test]
    fn slots_go_to_the_hottest_of_any_layer_and_on_the_dense_device_where_they_can() {
        let cache = filled(
            &[pool(1, &[0, 1], &[0]), pool(2, &[0, 1], &[1])],
            2,
            &[0.1, 0.7, 0.0, 0.9, 0.8, 0.2],
        );
        let places: Vec<_> = (0..6)
            .map(|expert| cache.find(expert).map(|(pool, _)| pool))
            .collect();
        assert_eq!(places, [None, Some(0), None, Some(1), Some(1), None]);
    }

    #[test]
    fn an_expert_moves_in_only_when_clearly_hotter_and_once_uses_have_earned_it() {
        let mut cache = filled(&[pool(1, &[0], &[0])], 1, &[0.5, 0.1]);
        assert_eq!(cache.replace(&[0.1, 0.9], 1), []);
        assert_eq!(cache.replace(&[0.5, 0.52], 1000), []);
        let upload = Upload {
            expert: 1,
            pool: 0,
            slot: 0,
        };
        assert_eq!(cache.replace(&[0.1, 0.9], 0), [upload]);
        assert_eq!((cache.find(0), cache.find(1)), (None, None));
        cache.finish(upload, true);
        assert_eq!(cache.find(1), Some((0, 0)));
    }

    #[test]
    fn whatever_is_found_is_wholly_in_its_slot_although_uploads_lag_and_fail() {
        for seed in 0..20 {
            let mut random = SmallRng::seed_from_u64(seed);
            let pools = [
                pool(3, &[0, 2], &[0]),
                pool(5, &[0, 1, 2], &[]),
                pool(1, &[1], &[1]),
            ];
            let mut cache = ExpertCache::new(&pools, 3, 8);
            let mut contents = pools.each_ref().map(|pool| vec![None; pool.slots]);
            let mut in_flight = cache.fill(&[0.0; 24]);
            let mut started = 0;
            for step in 1..=200 {
                while !in_flight.is_empty() && random.random_bool(0.6) {
                    let (upload, is_whole) = (
                        in_flight.swap_remove(random.random_range(0..in_flight.len())),
                        random.random_bool(0.8),
                    );
                    contents[upload.pool][upload.slot] = is_whole.then_some(upload.expert);
                    cache.finish(upload, is_whole);
                }
                let scores: Vec<f32> = (0..24).map(|_| random.random()).collect();
                for upload in cache.replace(&scores, 100) {
                    assert!(pools[upload.pool].layers.contains(&(upload.expert / 8)));
                    assert!(
                        in_flight
                            .iter()
                            .all(|other| (other.pool, other.slot) != (upload.pool, upload.slot))
                    );
                    contents[upload.pool][upload.slot] = None;
                    in_flight.push(upload);
                    started += 1;
                }
                assert!(started as f32 <= step as f32 * 100.0 / USES_PER_UPLOAD);
                for (expert, (pool, slot)) in
                    (0..24).filter_map(|expert| Some((expert, cache.find(expert)?)))
                {
                    assert_eq!(contents[pool][slot], Some(expert));
                }
            }
            assert!(started > 50);
        }
    }
}
