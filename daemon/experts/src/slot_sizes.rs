//! Divides a device's bytes among slot buffers.
//!
//! Kernels limit a tensor's size, so a large cache takes several slot buffers. Each then serves its
//! own layers, which keeps a layer's work on a device to one graph.

use crate::weights::ExpertLayout;

/// GPU kernels index a tensor with 32 bits.
const LARGEST_TENSOR: usize = (2 << 30) - PADDING;
/// After each tensor: its alignment, and what CUDA's kernels read past the last row.
const PADDING: usize = 1024;

/// The bytes of an expert in one layout, and the layers that have that layout.
#[derive(Clone, Debug)]
pub(crate) struct LayoutSizes {
    pub expert: usize,
    pub largest_tensor: usize,
    pub tensors: usize,
    /// Indices of the executor's layers.
    pub layers: Vec<usize>,
}

impl LayoutSizes {
    pub(crate) fn of(layout: &ExpertLayout, layers: Vec<usize>) -> Self {
        let largest_tensor = layout
            .tensors
            .iter()
            .map(|tensor| tensor.bytes)
            .max()
            .unwrap_or(1);
        Self {
            expert: layout.expert_bytes(),
            largest_tensor,
            tensors: layout.tensors.len(),
            layers,
        }
    }

    pub(crate) fn most_slots(&self, largest_buffer: usize) -> usize {
        (LARGEST_TENSOR.min(largest_buffer.saturating_sub(PADDING)) / self.largest_tensor).max(1)
    }

    /// The slots of one slot buffer that takes at most `bytes`.
    pub(crate) fn slots_in(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.tensors * PADDING) / self.expert
    }

    /// The most that `slots` take, in as few slot buffers as can be.
    fn bytes_for(&self, slots: usize, largest_buffer: usize) -> usize {
        slots * self.expert
            + slots.div_ceil(self.most_slots(largest_buffer)) * self.tensors * PADDING
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HotBuffer {
    pub layout: usize,
    pub slots: usize,
    pub layers: Vec<usize>,
}

/// Gives each layout the same fraction of its experts, within `bytes`.
pub(crate) fn hot_buffers(
    layouts: &[LayoutSizes],
    experts: usize,
    bytes: usize,
    largest_buffer: usize,
) -> Vec<HotBuffer> {
    let mut slots = vec![0; layouts.len()];
    let cost = |layout: usize, slots: usize| layouts[layout].bytes_for(slots, largest_buffer);
    let growth = |layout: usize, slots: usize| cost(layout, slots + 1) - cost(layout, slots);
    let mut left = bytes;
    while let Some(layout) = (0..layouts.len())
        .filter(|&layout| {
            slots[layout] < layouts[layout].layers.len() * experts
                && growth(layout, slots[layout]) <= left
        })
        .min_by(|&a, &b| {
            (slots[a] * layouts[b].layers.len()).cmp(&(slots[b] * layouts[a].layers.len()))
        })
    {
        left -= growth(layout, slots[layout]);
        slots[layout] += 1;
    }

    let mut buffers = Vec::new();
    for (layout, (sizes, slots)) in layouts.iter().zip(slots).enumerate() {
        let count = slots.div_ceil(sizes.most_slots(largest_buffer));
        // Dealt in turn, since neighbouring layers are alike in how well a cache serves them.
        buffers.extend((0..count).map(|buffer| {
            HotBuffer {
                layout,
                slots: slots / count + usize::from(buffer < slots % count),
                layers: sizes
                    .layers
                    .iter()
                    .copied()
                    .skip(buffer % sizes.layers.len())
                    .step_by(count)
                    .collect(),
            }
        }));
    }
    buffers
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

        #[test]
        fn buffers_fill_the_budget_and_serve_every_layer(
            shapes in prop::collection::vec((10_000..900_000usize, 1..12usize), 1..4),
            experts in 1..64usize,
            bytes in 0..400_000_000usize,
            largest_buffer in 1_000_000..100_000_000usize,
        ) {
            let layouts: Vec<LayoutSizes> = (shapes.iter().enumerate())
                .map(|(layout, &(tensor, layers))| LayoutSizes {
                    expert: 3 * tensor,
                    largest_tensor: tensor,
                    tensors: 3,
                    layers: (100 * layout..100 * layout + layers).collect(),
                })
                .collect();
            let buffers = hot_buffers(&layouts, experts, bytes, largest_buffer);
            let taken: usize = buffers.iter().map(|buffer| buffer.slots * layouts[buffer.layout].expert + 3 * PADDING).sum();
            prop_assert!(taken <= bytes);
            for (layout, sizes) in layouts.iter().enumerate() {
                let own: Vec<_> = buffers.iter().filter(|buffer| buffer.layout == layout).collect();
                let slots: usize = own.iter().map(|buffer| buffer.slots).sum();
                prop_assert!(slots == sizes.layers.len() * experts || bytes - taken < sizes.expert + 3 * PADDING);
                prop_assert!(own.iter().all(|buffer| buffer.slots * sizes.largest_tensor + PADDING <= largest_buffer));
                prop_assert!(slots == 0 || sizes.layers.iter().all(|layer| own.iter().any(|buffer| buffer.layers.contains(layer))));
            }
        }
    }
}
