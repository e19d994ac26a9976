//! Decides which experts the hot pools hold. It moves no byte itself.

/// One upload is earned by this many uses, which keeps uploads a small part of memory traffic.
const USES_PER_UPLOAD: f32 = 56.0;
/// Uploads that can be saved up, as during a long prompt.
const MOST_SAVED: f32 = 256.0;
/// Their slots serve nobody meanwhile.
const MOST_UNDER_WAY: usize = 16;
/// An expert must be this much hotter than the one that it replaces, and by a margin, given as a
/// share of the mean score.
const CLEARLY_HOTTER: f32 = 1.1;
const MARGIN: f32 = 0.1;
/// How much dearer a slot counts on a device other than the one that runs the expert's layer.
const AWAY_PENALTY: f32 = 1.25;

/// Slots that several layers share.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    pub slots: usize,
    pub layers: Vec<usize>,
    /// Those of `layers` whose dense part runs on the same device.
    pub home_layers: Vec<usize>,
}

/// An upload to be made. Experts are numbered over all layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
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
enum Slot {
    Free,
    Filling,
    Holds(usize),
}

#[derive(Debug)]
pub struct Cache {
    /// In each layer.
    experts: usize,
    /// For each layer, its pools and whether each is at home; those at home come first.
    pools_of: Vec<Vec<(usize, bool)>>,
    slots: Vec<Vec<Slot>>,
    residences: Vec<Residence>,
    earned: f32,
    under_way: usize,
}

impl Cache {
    pub fn new(pools: &[Pool], layers: usize, experts: usize) -> Self {
        let pools_of = |layer: usize| {
            let serving = pools
                .iter()
                .enumerate()
                .filter(|(_, pool)| pool.layers.contains(&layer));
            let mut serving: Vec<_> = serving
                .map(|(index, pool)| (index, pool.home_layers.contains(&layer)))
                .collect();
            serving.sort_by_key(|&(_, at_home)| !at_home);
            serving
        };
        Self {
            experts,
            pools_of: (0..layers).map(pools_of).collect(),
            slots: pools
                .iter()
                .map(|pool| vec![Slot::Free; pool.slots])
                .collect(),
            residences: vec![Residence::Absent; layers * experts],
            earned: 0.0,
            under_way: 0,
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
    pub fn fill(&mut self, scores: &[f32]) -> Vec<Move> {
        let mut order: Vec<usize> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| {
            scores[b]
                .total_cmp(&scores[a])
                .then((a % self.experts).cmp(&(b % self.experts)))
        });
        let mut taken = vec![0; self.slots.len()];
        let mut moves = Vec::new();
        for expert in order {
            // The emptiest, so that a layer's experts are spread and its devices work side by side.
            let fullness = |pool: usize| taken[pool] as f32 / self.slots[pool].len() as f32;
            let open = self.pools_of[expert / self.experts]
                .iter()
                .filter(|(pool, _)| taken[*pool] < self.slots[*pool].len());
            if let Some(&(pool, _)) =
                open.min_by(|a, b| b.1.cmp(&a.1).then(fullness(a.0).total_cmp(&fullness(b.0))))
            {
                moves.push(self.begin(Move {
                    expert,
                    pool,
                    slot: taken[pool],
                }));
                taken[pool] += 1;
            }
        }
        moves
    }

    /// The uploads to start after a step with this many uses. The experts that they replace are
    /// gone from now on, so no graph may be running.
    pub fn replace(&mut self, scores: &[f32], uses: u64) -> Vec<Move> {
        self.earned = (self.earned + uses as f32 / USES_PER_UPLOAD).min(MOST_SAVED);
        let allowed = (self.earned as usize).min(MOST_UNDER_WAY.saturating_sub(self.under_way));
        if allowed == 0 || self.slots.is_empty() {
            return Vec::new();
        }
        let margin = MARGIN * scores.iter().sum::<f32>() / scores.len() as f32;
        // For each pool, the price of its cheapest slots, cheapest last.
        let mut offers: Vec<Vec<(f32, usize)>> = (self.slots.iter())
            .map(|slots| {
                let offers = slots
                    .iter()
                    .enumerate()
                    .filter_map(|(index, slot)| match slot {
                        Slot::Free => Some((0.0, index)),
                        Slot::Filling => None,
                        Slot::Holds(expert) => {
                            Some((scores[*expert] * CLEARLY_HOTTER + margin, index))
                        }
                    });
                lowest(offers.collect(), allowed)
            })
            .collect();
        let outbids = |expert: usize, offers: &[Vec<(f32, usize)>], pools: &[(usize, bool)]| {
            let affordable = pools.iter().filter_map(|&(pool, at_home)| {
                let price = offers[pool]
                    .last()
                    .filter(|(price, _)| *price < scores[expert])?
                    .0;
                Some((if at_home { price } else { price * AWAY_PENALTY }, pool))
            });
            affordable
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map(|(_, pool)| pool)
        };
        let bidders = (0..scores.len()).filter(|&expert| {
            self.residences[expert] == Residence::Absent
                && outbids(expert, &offers, &self.pools_of[expert / self.experts]).is_some()
        });
        let bidders = lowest(
            bidders.map(|expert| (-scores[expert], expert)).collect(),
            allowed,
        );

        let mut moves = Vec::new();
        for (_, expert) in bidders.into_iter().rev() {
            if let Some(pool) = outbids(expert, &offers, &self.pools_of[expert / self.experts])
                && let Some((_, slot)) = offers[pool].pop()
            {
                moves.push(self.begin(Move { expert, pool, slot }));
            }
        }
        self.earned -= moves.len() as f32;
        moves
    }

    fn begin(&mut self, upload: Move) -> Move {
        if let Slot::Holds(evicted) =
            std::mem::replace(&mut self.slots[upload.pool][upload.slot], Slot::Filling)
        {
            self.residences[evicted] = Residence::Absent;
        }
        self.residences[upload.expert] = Residence::Arriving;
        self.under_way += 1;
        upload
    }

    /// Ends an upload. Only a whole one puts its slot into use.
    pub fn finish(&mut self, Move { expert, pool, slot }: Move, whole: bool) {
        self.under_way -= 1;
        (self.slots[pool][slot], self.residences[expert]) = if whole {
            (Slot::Holds(expert), Residence::Present { pool, slot })
        } else {
            (Slot::Free, Residence::Absent)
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

    fn filled(pools: &[Pool], layers: usize, scores: &[f32]) -> Cache {
        let mut cache = Cache::new(pools, layers, scores.len() / layers);
        cache
            .fill(scores)
            .into_iter()
            .for_each(|upload| cache.finish(upload, true));
        cache
    }

    fn pool(slots: usize, layers: &[usize], home_layers: &[usize]) -> Pool {
        Pool {
            slots,
            layers: layers.to_vec(),
            home_layers: home_layers.to_vec(),
        }
    }

    #[test]
    fn slots_go_to_the_hottest_of_any_layer_and_at_home_where_they_can() {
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
        let upload = Move {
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
            let mut cache = Cache::new(&pools, 3, 8);
            let mut contents = pools.each_ref().map(|pool| vec![None; pool.slots]);
            let mut under_way = cache.fill(&[0.0; 24]);
            let mut started = 0;
            for step in 1..=200 {
                while !under_way.is_empty() && random.random_bool(0.6) {
                    let (upload, whole) = (
                        under_way.swap_remove(random.random_range(0..under_way.len())),
                        random.random_bool(0.8),
                    );
                    contents[upload.pool][upload.slot] = whole.then_some(upload.expert);
                    cache.finish(upload, whole);
                }
                let scores: Vec<f32> = (0..24).map(|_| random.random()).collect();
                for upload in cache.replace(&scores, 100) {
                    assert!(pools[upload.pool].layers.contains(&(upload.expert / 8)));
                    assert!(
                        under_way
                            .iter()
                            .all(|other| (other.pool, other.slot) != (upload.pool, upload.slot))
                    );
                    contents[upload.pool][upload.slot] = None;
                    under_way.push(upload);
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
