//! The devices' part of a subgraph: their queues, their slot buffers and their streams.

use std::sync::{Arc, Mutex};

use berth_ggml::{Backend, Device};
use berth_pin::Pins;
use berth_plan::DevicePlacement;

use crate::Result;
use crate::allocation::Residency;
use crate::device_queue::DeviceQueue;
use crate::expert_batch::Assignment;
use crate::run::SubgraphRun;
use crate::slot_buffer::SlotBuffer;
use crate::slot_table::SlotTable;
use crate::stream::{Stream, Work};
use crate::weights::ExpertWeights;

/// One of the placement's devices.
pub(crate) struct Station {
    // It comes first, so that its work has ended when the rest is freed.
    pub queue: DeviceQueue,
    pub stream: Option<Stream>,
    pub table: Option<SlotTable>,
}

impl Station {
    pub(crate) fn new(
        placed: &DevicePlacement,
        device: Device,
        backend: Arc<Backend>,
        weights: &ExpertWeights,
    ) -> Result<Self> {
        // The table comes out of the scratch memory, of which it is a small part.
        let holds_experts = placed.hot_cache > 0 || !placed.cold.is_empty();
        let table = Some(SlotTable::bytes(weights, device)).filter(|&bytes| {
            holds_experts && placed.dense_layers > 0 && bytes <= placed.scratch / 4
        });
        let scratch = placed.scratch - table.unwrap_or(0);
        let stream = || Stream::new(weights, device, placed.stream);
        Ok(Self {
            queue: DeviceQueue::new(&placed.name, device, backend, scratch, placed.mailbox)?,
            stream: (placed.stream > 0).then(stream).transpose()?,
            table: table.map(|_| SlotTable::new(weights, device)).transpose()?,
        })
    }
}

/// Everywhere, `dense` is the index of the dense device's station, and `None` the host.
pub(crate) struct Devices {
    pub stations: Vec<Station>,
    /// Each with the index of its station. The hot ones come first, in the order of the cache's pools.
    pub buffers: Vec<(usize, SlotBuffer)>,
    pub pins: Arc<Mutex<Pins>>,
}

impl Devices {
    pub(crate) fn queues(&mut self) -> impl Iterator<Item = &mut DeviceQueue> {
        self.stations.iter_mut().map(|station| &mut station.queue)
    }

    /// The station that streams the host's experts of a layer, and the size of its groups.
    pub(crate) fn streamer(&self, dense: Option<usize>, layout: usize) -> Option<(usize, usize)> {
        let size = |index: usize| self.stations[index].stream.as_ref()?.group_size(layout);
        (dense.into_iter().chain(0..self.stations.len())).find_map(|it| Some((it, size(it)?)))
    }

    /// The slot buffer in which the dense device can find this layer's experts by itself. It may send
    /// the table.
    pub(crate) fn looks_up(
        &mut self,
        run: &SubgraphRun,
        dense: usize,
        residency: &Residency,
    ) -> Option<usize> {
        let Station { queue, table, .. } = &mut self.stations[dense];
        let table = table.as_mut().filter(|_| queue.takes_whole(run))?;
        let own = |index: usize| Some(&self.buffers[index]).filter(|it| it.0 == dense);
        table.buffer_for(run, queue, residency, |index| own(index).map(|it| &it.1))
    }

    /// Starts on the buffer that [`Self::looks_up`] gave. That writes every row, so it comes first.
    pub(crate) fn start_looked_up(&mut self, run: &SubgraphRun, buffer: usize) -> Result<()> {
        let (dense, buffer) = &self.buffers[buffer];
        let Station { queue, table, .. } = &mut self.stations[*dense];
        let source = table.as_ref().expect("it looks up").source(run);
        let graph = queue.whole(run, &buffer.tensors, source)?;
        queue.enqueue(run, graph, &[])
    }

    /// Starts each device on its assignments, the dense one first. `streamed` has its station.
    pub(crate) fn start(
        &mut self,
        run: &SubgraphRun,
        dense: Option<usize>,
        weights: &ExpertWeights,
        mut resident: Vec<(usize, Vec<Assignment>)>,
        mut streamed: Option<(usize, Vec<Assignment>)>,
    ) -> Result<()> {
        let layout = weights.layers[run.subgraph.layer].layout;
        let others = (0..self.stations.len()).filter(|&index| Some(index) != dense);
        for index in dense.into_iter().chain(others) {
            let own = resident.extract_if(.., |it| self.buffers[it.0].0 == index);
            let work = Work {
                resident: own
                    .map(|(buffer, uses)| (&self.buffers[buffer].1, uses))
                    .collect(),
                streamed: streamed
                    .take_if(|it| it.0 == index)
                    .map_or(Vec::new(), |it| it.1),
                is_dense: Some(index) == dense,
            };
            let Station { queue, stream, .. } = &mut self.stations[index];
            let has_work = !work.resident.is_empty() || !work.streamed.is_empty();
            match stream.as_mut().filter(|it| it.group_size(layout).is_some()) {
                Some(stream) if run.is_prefill && has_work => {
                    stream.run(run, queue, work, weights, &self.pins)?
                }
                _ => (work.resident.into_iter()).try_for_each(|(buffer, mut uses)| {
                    let slots = (&buffer.tensors[..], Some(buffer.slots));
                    queue.start_all(run, slots, &mut uses, work.is_dense)
                })?,
            }
        }
        Ok(())
    }
}
