//! Turns a placement into slot buffers for each device, and decides what they first hold.

use std::collections::BTreeMap;

use berth_ggml::Device;
use berth_plan::{DevicePlacement, ExpertRun};

use crate::cache::{CachePool, ExpertCache};
use crate::heat::Heat;
use crate::slot_sizes::{LayoutSizes, hot_buffers};
use crate::weights::ExpertWeights;
use crate::{Error, Result};

/// A device, with what the placement gives it.
pub type PlacedDevice<'p> = (&'p DevicePlacement, Device);

/// The bytes of experts in each place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExpertBytes {
    /// For each device.
    pub hot: Vec<u64>,
    pub cold: Vec<u64>,
    /// What no device holds.
    pub host: u64,
    pub total: u64,
}

/// A slot buffer to be made. `device` and `layout` are indices.
pub(crate) struct SlotBufferSpec {
    pub device: usize,
    pub layout: usize,
    pub slots: usize,
}

/// The slot buffer and the slot of each expert that a device holds.
pub(crate) struct Residency {
    pub cache: ExpertCache,
    pub cold: Vec<Option<(usize, usize)>>,
}

impl Residency {
    /// An expert's slot buffer and slot, a hot one first.
    pub(crate) fn find(&self, expert: usize) -> Option<(usize, usize)> {
        self.cache.find(expert).or(self.cold[expert])
    }

    /// For each expert, whether any device holds it.
    pub(crate) fn on_device(&self) -> Vec<bool> {
        let is_held = |expert| self.find(expert).is_some();
        (0..self.cold.len()).map(is_held).collect()
    }
}

pub(crate) struct Allocation {
    /// The hot ones come first, in the order of the cache's pools.
    pub buffers: Vec<SlotBufferSpec>,
    pub hot_buffers: usize,
    /// As it is once every slot has been filled.
    pub residency: Residency,
}

impl Allocation {
    pub(crate) fn new(
        weights: &ExpertWeights,
        devices: &[PlacedDevice],
        dense_device: impl Fn(u32) -> Option<Device>,
        heat: &Heat,
    ) -> Result<Self> {
        let (layers, per_layer) = (&weights.layers, weights.experts);
        let layers_of = |layout| (0..layers.len()).filter(move |&it| layers[it].layout == layout);
        let sizes: Vec<LayoutSizes> = (weights.layouts.iter().enumerate())
            .map(|(index, layout)| LayoutSizes::of(layout, layers_of(index).collect()))
            .collect();
        let mut buffers = Vec::new();
        let mut add = |device: usize, layout: usize, slots| {
            buffers.push(SlotBufferSpec {
                device,
                layout,
                slots,
            });
            buffers.len() - 1
        };

        let mut pools = Vec::new();
        for (index, &(placed, device)) in devices.iter().enumerate() {
            let (bytes, max_size) = (placed.hot_cache as usize, device.buffer_type().max_size());
            let is_local = |&it: &usize| dense_device(layers[it].number) == Some(device);
            for hot in hot_buffers(&sizes, per_layer, bytes, max_size) {
                add(index, hot.layout, hot.slots);
                pools.push(CachePool {
                    slots: hot.slots,
                    local_layers: hot.layers.iter().copied().filter(is_local).collect(),
                    layers: hot.layers,
                });
            }
        }
        let mut cache = ExpertCache::new(&pools, layers.len(), per_layer);
        for upload in cache.fill(&heat.scores()) {
            cache.finish(upload, true);
        }

        let mut cold = vec![None; weights.count()];
        for (index, (placed, device)) in devices.iter().enumerate() {
            let mut by_layout: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
            for ExpertRun { layer, experts } in &placed.cold {
                let missing =
                    || Error::Unfamiliar(format!("layer {layer} has no experts {experts:?}"));
                let fits = experts.end as usize <= per_layer;
                let layer = weights
                    .index_of(*layer)
                    .filter(|_| fits)
                    .ok_or_else(missing)?;
                let alike = by_layout.entry(layers[layer].layout).or_default();
                alike.extend(experts.clone().map(|id| layer * per_layer + id as usize));
            }
            for (layout, experts) in by_layout {
                let most = sizes[layout].most_slots(device.buffer_type().max_size());
                for group in experts.chunks(most) {
                    let buffer = add(index, layout, group.len());
                    for (slot, &expert) in group.iter().enumerate() {
                        cold[expert] = Some((buffer, slot));
                    }
                }
            }
        }
        Ok(Self {
            buffers,
            hot_buffers: pools.len(),
            residency: Residency { cache, cold },
        })
    }

    /// `sizes` are the bytes of each slot buffer.
    pub(crate) fn expert_bytes(
        &self,
        weights: &ExpertWeights,
        devices: usize,
        sizes: impl Iterator<Item = u64>,
    ) -> ExpertBytes {
        let mut bytes = ExpertBytes::default();
        (bytes.hot, bytes.cold) = (vec![0; devices], vec![0; devices]);
        for (index, (buffer, size)) in self.buffers.iter().zip(sizes).enumerate() {
            match index < self.hot_buffers {
                true => bytes.hot[buffer.device] += size,
                false => bytes.cold[buffer.device] += size,
            }
        }
        for (expert, on_device) in self.residency.on_device().into_iter().enumerate() {
            let size = weights.layout_of(expert).expert_bytes() as u64;
            bytes.total += size;
            bytes.host += if on_device { 0 } else { size };
        }
        bytes
    }
}
