//! A prefill on a device, in small groups of experts.
//!
//! A GPU launches blocks for every slot of a buffer, used or not. So each group is first brought
//! into a small buffer of its own: from the host, or from the device's large buffers. The host's
//! groups take turns in two, one being filled while the other is used. Nothing is evicted.

use std::sync::{Mutex, PoisonError};

use berth_ggml::{Backend, Buffer, Device, Event};
use berth_pin::Pins;

use crate::Result;
use crate::costs::Costs;
use crate::device_queue::DeviceQueue;
use crate::expert_batch::{Assignment, Group, groups};
use crate::run::SubgraphRun;
use crate::slot_buffer::{self, SlotBuffer};
use crate::slot_sizes::LayoutSizes;
use crate::weights::ExpertWeights;

/// The one after the two that uploads fill.
const GATHERED: usize = 2;

pub(crate) struct Stream {
    pub costs: Costs,
    /// A back end of its own, so that copies overlap the device's work.
    copier: Backend,
    /// For each of the two buffers, the end of its last upload and of its last batch.
    filled: [Event; 2],
    freed: [Event; 2],
    /// For each layout, its slot buffers, if they have room. All layouts lie over the same memory.
    buffers: Vec<Option<[SlotBuffer; 3]>>,
    last_layout: Option<usize>,
    memory: Buffer,
}

/// A device's part of a prefill's layer.
pub(crate) struct Work<'w> {
    pub resident: Vec<(&'w SlotBuffer, Vec<Assignment>)>,
    pub streamed: Vec<Assignment>,
    pub is_dense: bool,
}

impl Stream {
    pub(crate) fn new(weights: &ExpertWeights, device: Device, bytes: u64) -> Result<Self> {
        let buffer_type = device.buffer_type();
        let memory = buffer_type.allocate(bytes as usize)?;
        let third = bytes as usize / 3 / buffer_type.alignment() * buffer_type.alignment();
        let buffers = (weights.layouts.iter())
            .map(|layout| {
                let slots = LayoutSizes::of(layout, Vec::new()).slots_in(third);
                // Slots are gathered as rows of 32-bit words.
                let has_words = layout.tensors.iter().all(|it| it.bytes.is_multiple_of(4));
                (slots > 1 && has_words).then(|| {
                    let at = |part| {
                        SlotBuffer::within(layout, slots, buffer_type, &memory, part * third)
                    };
                    std::array::from_fn(at)
                })
            })
            .collect();
        Ok(Self {
            costs: Costs::default(),
            copier: Backend::new(device, 1)?,
            filled: [(); 2].map(|()| Event::new(device)),
            freed: [(); 2].map(|()| Event::new(device)),
            buffers,
            last_layout: None,
            memory,
        })
    }

    /// The most experts in a group. The last slot of a buffer is for padding.
    pub(crate) fn group_size(&self, layout: usize) -> Option<usize> {
        Some(self.buffers[layout].as_ref()?[0].slots - 1)
    }

    /// Returns when the last batch has been queued.
    pub(crate) fn run(
        &mut self,
        run: &SubgraphRun,
        queue: &mut DeviceQueue,
        work: Work,
        weights: &ExpertWeights,
        pins: &Mutex<Pins>,
    ) -> Result<()> {
        let (layer, is_dense) = (run.subgraph.layer, work.is_dense);
        let layout = weights.layers[layer].layout;
        let size = self.group_size(layout).expect("the caller checked");
        if self.last_layout.replace(layout) != Some(layout) {
            // Another layout's bytes, read as this one's, could be NaN.
            queue.settle();
            self.memory.zero();
        }
        let buffers = self.buffers[layout].as_ref().expect("it has a size");
        let capacity = queue.capacity(&run.subgraph.program)?;
        let compute = |queue: &mut DeviceQueue, group: &Group, buffer: &SlotBuffer| {
            (group.batches(capacity))
                .try_for_each(|batch| queue.start(run, &buffer.tensors, batch, is_dense))
        };
        let gather = |queue: &mut DeviceQueue, (from, group): (&SlotBuffer, Group)| {
            let to = &buffers[GATHERED];
            queue.gather(
                run,
                [from, to].map(|it| (&it.tensors[..], it.slots)),
                &group.sources,
            )?;
            compute(queue, &group, to)
        };
        let resident = work.resident.into_iter().flat_map(|(buffer, assignments)| {
            (groups(assignments, size, capacity).into_iter()).map(move |group| (buffer, group))
        });
        let mut resident = Vec::from_iter(resident).into_iter();
        let streamed = groups(work.streamed, size, capacity);
        if streamed.is_empty() {
            return resident.try_for_each(|group| gather(queue, group));
        }

        let mut pins = pins.lock().unwrap_or_else(PoisonError::into_inner);
        // A group's upload is queued before the one ahead of it has ended, so the link never rests.
        let outcome = (0..=streamed.len()).try_for_each(|turn| {
            if let Some(group) = streamed.get(turn) {
                let experts = group.sources.iter().map(|id| layer * weights.experts + id);
                let (experts, to) = (experts.zip(0..), &buffers[turn % 2].tensors);
                self.freed[turn % 2].synchronize();
                slot_buffer::start_upload(weights, experts, to, &mut pins, Some(&self.copier))?;
                self.filled[turn % 2].record(&self.copier);
                queue.traffic.streamed += group.sources.len() as u64;
            }
            if let Some(last) = turn.checked_sub(1) {
                self.filled[last % 2].synchronize();
                compute(queue, &streamed[last], &buffers[last % 2])?;
                self.freed[last % 2].record(&queue.backend);
            }
            // The device's own experts fill the time of the uploads that are left.
            let due = resident.len().div_ceil((streamed.len() - turn).max(1));
            (resident.by_ref().take(due)).try_for_each(|group| gather(queue, group))
        });
        self.copier.synchronize();
        outcome
    }
}
