//! A table on the dense device from each expert to a slot, by which the device starts on its own
//! experts before the host has seen the router's choice.

use berth_ggml::{Buffer, Device, Tensor, sys};
use bytemuck::cast_slice;

use crate::Result;
use crate::allocation::Residency;
use crate::arena::{Arena, place_in};
use crate::device_graph::{Rows, SlotSource};
use crate::device_queue::DeviceQueue;
use crate::run::SubgraphRun;
use crate::slot_buffer::SlotBuffer;
use crate::weights::ExpertWeights;

pub(crate) struct SlotTable {
    /// A row for each layer.
    tensor: Tensor,
    experts: usize,
    /// For each layer, the slot buffer that its row is for. `None` as a whole while it is out of date.
    buffers: Option<Vec<Option<usize>>>,
    _memory: (Buffer, Arena),
}

impl SlotTable {
    /// Each row starts where a tensor may.
    fn shape(weights: &ExpertWeights, device: Device) -> [usize; 3] {
        let alignment = device.buffer_type().alignment().div_ceil(size_of::<i32>());
        [
            weights.experts.next_multiple_of(alignment),
            weights.layers.len(),
            1,
        ]
    }

    pub(crate) fn bytes(weights: &ExpertWeights, device: Device) -> u64 {
        (Self::shape(weights, device).iter().product::<usize>() * size_of::<i32>()) as u64
    }

    pub(crate) fn new(weights: &ExpertWeights, device: Device) -> Result<Self> {
        let memory = (device.buffer_type()).allocate(Self::bytes(weights, device) as usize)?;
        let arena = Arena::new(1);
        let tensor = arena.tensor(sys::GGML_TYPE_I32, Self::shape(weights, device));
        place_in(tensor, &memory, 0);
        Ok(Self {
            tensor,
            experts: weights.experts,
            buffers: None,
            _memory: (memory, arena),
        })
    }

    /// An expert has come or gone.
    pub(crate) fn outdate(&mut self) {
        self.buffers = None;
    }

    /// The slot buffer that the table gives for this run's layer, if any. `own` gives a buffer by its
    /// index if it lies on the table's device.
    pub(crate) fn buffer_for<'b>(
        &mut self,
        run: &SubgraphRun,
        queue: &mut DeviceQueue,
        residency: &Residency,
        own: impl Fn(usize) -> Option<&'b SlotBuffer>,
    ) -> Option<usize> {
        let (tensor, experts) = (self.tensor, self.experts);
        let buffers = self.buffers.get_or_insert_with(|| {
            let mut table = vec![0; tensor.bytes() / size_of::<i32>()];
            let fill = |(layer, row): (usize, &mut [i32])| {
                let places = (0..experts).map(|id| residency.find(layer * experts + id));
                let is_large = |&buffer: &usize| own(buffer).is_some_and(|it| it.slots >= experts);
                let buffer = places
                    .clone()
                    .flatten()
                    .map(|it| it.0)
                    .filter(is_large)
                    .min()?;
                let held = places.map(|place| place.filter(|it| it.0 == buffer).map(|it| it.1));
                fill_row(&held.collect::<Vec<_>>(), row);
                Some(buffer)
            };
            let buffers = table
                .chunks_mut(tensor.size(0))
                .enumerate()
                .map(fill)
                .collect();
            queue.send(run, tensor, 0, cast_slice(&table));
            buffers
        });
        buffers[run.subgraph.layer]
    }

    pub(crate) fn source(&self, run: &SubgraphRun) -> SlotSource {
        let (ids, offset) = (run.subgraph.ids, run.subgraph.layer * self.tensor.stride(1));
        SlotSource {
            row: Rows::within(self.tensor, offset, self.experts),
            ids: Rows::of(ids),
            ids_stride: ids.stride(1),
        }
    }
}

/// Each absent expert gets a padding slot of its own, since a GPU's kernels need a token's slots to
/// differ. None is as large as the count of experts.
fn fill_row(held: &[Option<usize>], row: &mut [i32]) {
    let mut is_free = vec![true; held.len()];
    for slot in held.iter().flatten().filter(|&&slot| slot < held.len()) {
        is_free[*slot] = false;
    }
    let mut free = (0..held.len()).filter(|&slot| is_free[slot]);
    for (to, slot) in row.iter_mut().zip(held) {
        *to = slot.or_else(|| free.next()).expect("one is free for each") as i32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absent_experts_get_slots_that_no_other_of_their_layer_has() {
        let mut row = [0; 5];
        fill_row(&[None, Some(0), Some(90), None, Some(2)], &mut row);
        assert_eq!(row, [1, 0, 90, 3, 2]);
    }
}
