//! Cuts a device's bytes into banks of slots.
//!
//! A bank is one tensor for each part of an expert, with a slice for each slot. Kernels limit
//! a tensor's size, so a large pool takes several banks. Each then serves its own layers, which
//! keeps a layer's work on a device to one graph.

use crate::weights::Class;

/// GPU kernels index a tensor with 32 bits.
const LARGEST_TENSOR: usize = (2 << 30) - PADDING;
/// After each tensor: its alignment, and what CUDA's kernels read past the last row.
const PADDING: usize = 1024;

/// What the layout needs to know of a class.
#[derive(Clone, Debug)]
pub(crate) struct Sizes {
    pub expert: usize,
    pub largest_part: usize,
    pub parts: usize,
    /// Indices of the executor's layers.
    pub layers: Vec<usize>,
}

impl Sizes {
    pub(crate) fn of(class: &Class, layers: Vec<usize>) -> Self {
        let largest_part = class.parts.iter().map(|part| part.bytes).max().unwrap_or(1);
        Self {
            expert: class.expert_bytes(),
            largest_part,
            parts: class.parts.len(),
            layers,
        }
    }

    pub(crate) fn most_slots(&self, largest_buffer: usize) -> usize {
        (LARGEST_TENSOR.min(largest_buffer.saturating_sub(PADDING)) / self.largest_part).max(1)
    }

    /// The slots of one bank that takes at most `bytes`.
    pub(crate) fn slots_in(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.parts * PADDING) / self.expert
    }

    /// The most that `slots` take, in as few banks as can be.
    fn bytes_for(&self, slots: usize, largest_buffer: usize) -> usize {
        slots * self.expert + slots.div_ceil(self.most_slots(largest_buffer)) * self.parts * PADDING
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HotBank {
    pub class: usize,
    pub slots: usize,
    pub layers: Vec<usize>,
}

/// Gives each class the same share of its experts, within `bytes`.
pub(crate) fn hot_banks(
    classes: &[Sizes],
    experts: usize,
    bytes: usize,
    largest_buffer: usize,
) -> Vec<HotBank> {
    let mut slots = vec![0; classes.len()];
    let cost = |class: usize, slots: usize| classes[class].bytes_for(slots, largest_buffer);
    let growth = |class: usize, slots: usize| cost(class, slots + 1) - cost(class, slots);
    let mut left = bytes;
    while let Some(class) = (0..classes.len())
        .filter(|&class| {
            slots[class] < classes[class].layers.len() * experts
                && growth(class, slots[class]) <= left
        })
        .min_by(|&a, &b| {
            (slots[a] * classes[b].layers.len()).cmp(&(slots[b] * classes[a].layers.len()))
        })
    {
        left -= growth(class, slots[class]);
        slots[class] += 1;
    }

    let mut banks = Vec::new();
    for (class, (sizes, slots)) in classes.iter().zip(slots).enumerate() {
        let count = slots.div_ceil(sizes.most_slots(largest_buffer));
        // Dealt in turn, since neighbouring layers are alike in how well a cache serves them.
        banks.extend((0..count).map(|bank| {
            HotBank {
                class,
                slots: slots / count + usize::from(bank < slots % count),
                layers: sizes
                    .layers
                    .iter()
                    .copied()
                    .skip(bank % sizes.layers.len())
                    .step_by(count)
                    .collect(),
            }
        }));
    }
    banks
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

        #[test]
        fn banks_fill_the_budget_and_serve_every_layer(
            shapes in prop::collection::vec((10_000..900_000usize, 1..12usize), 1..4),
            experts in 1..64usize,
            bytes in 0..400_000_000usize,
            largest_buffer in 1_000_000..100_000_000usize,
        ) {
            let classes: Vec<Sizes> = (shapes.iter().enumerate())
                .map(|(class, &(part, layers))| Sizes {
                    expert: 3 * part,
                    largest_part: part,
                    parts: 3,
                    layers: (100 * class..100 * class + layers).collect(),
                })
                .collect();
            let banks = hot_banks(&classes, experts, bytes, largest_buffer);
            let taken: usize = banks.iter().map(|bank| bank.slots * classes[bank.class].expert + 3 * PADDING).sum();
            prop_assert!(taken <= bytes);
            for (class, sizes) in classes.iter().enumerate() {
                let own: Vec<_> = banks.iter().filter(|bank| bank.class == class).collect();
                let slots: usize = own.iter().map(|bank| bank.slots).sum();
                prop_assert!(slots == sizes.layers.len() * experts || bytes - taken < sizes.expert + 3 * PADDING);
                prop_assert!(own.iter().all(|bank| bank.slots * sizes.largest_part + PADDING <= largest_buffer));
                prop_assert!(slots == 0 || sizes.layers.iter().all(|layer| own.iter().any(|bank| bank.layers.contains(layer))));
            }
        }
    }
}
