//! Runs one expert subgraph: partitions its assignments by where each expert lies, starts every
//! device on its own, computes the host's meanwhile, and merges the rows.

use std::sync::Arc;
use std::time::Instant;

use berth_api::CacheCounts;
use berth_ggml::{Backend, Device, Tensor, sys};
use berth_kernels::Kernels;
use berth_scheduler::StepKind;
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::allocation::Residency;
use crate::device_queue::{DeviceQueue, SubgraphRun, Traffic};
use crate::expert_batch::{Assignment, ExpertBatch, RoutingShape, split};
use crate::heat::Heat;
use crate::pin_thread::{PinControl, StreamUpload};
use crate::program::FfnProgram;
use crate::slot_buffer::SlotBuffer;
use crate::stream::Stream;
use crate::subgraph::ExpertSubgraph;
use crate::weights::ExpertWeights;
use crate::{Error, Result};

/// Up to this many tokens of a prompt are quickest on a GPU's decode kernels. A prefill's last layer
/// often has no more, as only tokens with an output reach it.
const FEW_TOKENS: usize = 8;

pub(crate) struct Dispatcher {
    pub weights: ExpertWeights,
    // Queues come before slot buffers, so that their work has ended when those are freed.
    pub host: DeviceQueue,
    /// Keeps the CPU's back end for the light operations between the host back end's own.
    pub _one_thread: Arc<Backend>,
    pub queues: Vec<DeviceQueue>,
    /// Each with the index of its queue. The hot ones come first, in the order of the cache's pools.
    pub buffers: Vec<(usize, SlotBuffer)>,
    pub stream: Option<Stream>,
    /// `None` where the host uses ggml's throughout.
    pub kernels: Option<Kernels>,
    pub residency: Residency,
    pub heat: Heat,
    pub pins: PinControl,
    /// Of the step that runs.
    pub step_kind: StepKind,
    pub counts: CacheCounts,
    /// For each layer.
    pub traffic: Vec<Traffic>,
    /// Each subgraph's layer and ids, if they are being recorded.
    pub trace: Option<Vec<(usize, Vec<usize>)>>,
    pub workspace: Workspace,
}

/// Reused from subgraph to subgraph.
#[derive(Default)]
pub(crate) struct Workspace {
    ids: Vec<i32>,
    input: Vec<f32>,
    results: Vec<f32>,
    programs: Vec<FfnProgram>,
}

/// A subgraph's assignments, by where they are computed. On the host and in the stream, an
/// assignment's slot is its expert's number in the layer.
#[derive(Default)]
struct Partition {
    /// By the index of their slot buffer.
    resident: Vec<(usize, Vec<Assignment>)>,
    streamed: Vec<Assignment>,
    host: Vec<Assignment>,
}

impl Dispatcher {
    /// `graph` holds the subgraph's own nodes, whose tensors lie on `dense_device`.
    pub(crate) fn run(
        &mut self,
        subgraph: &ExpertSubgraph,
        graph: &mut sys::ggml_cgraph,
        dense_device: Option<Device>,
    ) -> Result<()> {
        if !subgraph.output.is_computed() {
            return Ok(());
        }
        let dense = (self.queues.iter()).position(|queue| Some(queue.device) == dense_device);
        let mut workspace = std::mem::take(&mut self.workspace);
        let outcome = self.partition_and_run(subgraph, graph, dense, &mut workspace);
        self.workspace = workspace;
        if outcome.is_err() {
            self.queues.iter_mut().for_each(DeviceQueue::abandon);
            self.host.abandon();
        }
        let traffic = &mut self.traffic[subgraph.layer];
        traffic.subgraphs += 1;
        traffic.scratch_per_use = subgraph.program.scratch_per_assignment() as u64;
        for queue in &mut self.queues {
            *traffic += std::mem::take(&mut queue.traffic);
        }
        outcome
    }

    /// Here and below, `dense` is the index of the dense device's queue; `None` is the host.
    fn partition_and_run(
        &mut self,
        subgraph: &ExpertSubgraph,
        graph: &mut sys::ggml_cgraph,
        dense: Option<usize>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let routing = RoutingShape {
            used: subgraph.ids.size(0),
            tokens: subgraph.ids.size(1),
        };
        let is_prefill = self.step_kind == StepKind::Prefill && routing.tokens > FEW_TOKENS;
        self.fetch(subgraph.ids, dense, &mut workspace.ids);
        let ids = self.read_ids(subgraph, routing, &workspace.ids)?;
        let Partition {
            resident,
            streamed,
            mut host,
        } = self.partition(subgraph.layer, &ids, is_prefill);
        if !self.pins.is_frozen() {
            self.heat.record(subgraph.layer, &ids, routing.used);
        }
        if let Some(trace) = &mut self.trace {
            trace.push((subgraph.layer, ids));
        }
        if dense.is_none() && host.len() == routing.entries() {
            let start = Instant::now();
            // SAFETY: without a dense device both lie on the host, and ggml's scheduler leaves them
            // to us. They may overlap, but `run_fused` lets the input go before it takes the output.
            let (input, output) = unsafe {
                (
                    || subgraph.input.host_bytes(),
                    || subgraph.output.host_bytes_mut(),
                )
            };
            if !self.run_fused(subgraph, &host, input, output) {
                self.host.compute(graph)?;
            }
            self.record_host_time(subgraph, is_prefill, host.len(), start);
            return Ok(());
        }

        let (mut local, mut remote): (Vec<_>, Vec<_>) =
            (resident.into_iter()).partition(|(buffer, _)| Some(self.buffers[*buffer].0) == dense);
        let streams_locally = self.stream.as_ref().map(|stream| stream.queue) == dense;
        let via_host = (remote.iter().flat_map(|(_, assignments)| assignments))
            .chain(if streams_locally { &[] } else { &streamed[..] })
            .chain(&host);
        let mut rows_via_host: Vec<usize> = via_host.map(|it| it.row).collect();
        rows_via_host.sort_unstable();
        if !rows_via_host.is_empty() {
            self.fetch(subgraph.input, dense, &mut workspace.input);
            let values = subgraph.output.bytes() / size_of::<f32>();
            workspace.results.resize(values, 0.0);
        }
        let programs = &mut workspace.programs;
        let known = programs.iter().position(|it| *it == subgraph.program);
        let program = known.unwrap_or_else(|| {
            programs.push(subgraph.program.clone());
            programs.len() - 1
        });
        let run = &mut SubgraphRun {
            subgraph,
            program,
            routing,
            is_prefill,
            input: cast_slice(&workspace.input),
            results: cast_slice_mut(&mut workspace.results),
        };

        // A batch in place writes every row, so only one may, and it must come first.
        for (index, (buffer, assignments)) in local.iter_mut().enumerate() {
            let (queue, buffer) = &self.buffers[*buffer];
            start_local(
                &mut self.queues[*queue],
                run,
                buffer,
                assignments,
                index == 0,
            )?;
        }
        for (buffer, assignments) in &mut remote {
            let (queue, buffer) = &self.buffers[*buffer];
            let queue = &mut self.queues[*queue];
            start_via_host(queue, run, &buffer.tensors, Some(buffer.slots), assignments)?;
        }
        self.stream(run, &streamed, streams_locally)?;
        if !host.is_empty() {
            let start = Instant::now();
            if !self.run_fused(subgraph, &host, || run.input, || &mut *run.results) {
                // Padding would cost the host as much as real experts, and one token needs none.
                let slots = Some(self.weights.experts).filter(|_| routing.tokens == 1);
                let tensors = &self.weights.layers[subgraph.layer].tensors;
                start_via_host(&mut self.host, run, tensors, slots, &mut host)?;
                self.host.collect(run);
            }
            self.record_host_time(subgraph, is_prefill, host.len(), start);
        }
        self.queues.iter_mut().for_each(|queue| queue.collect(run));

        match dense {
            Some(dense) => self.queues[dense].write_results(run, &rows_via_host)?,
            None => subgraph.output.write(0, run.results),
        }
        Ok(())
    }

    /// Computes `assignments`, which are in the order of their rows, on berth's fused kernel. False
    /// if that cannot run this layer.
    fn run_fused<'m>(
        &mut self,
        subgraph: &ExpertSubgraph,
        assignments: &[Assignment],
        input: impl FnOnce() -> &'m [u8],
        output: impl FnOnce() -> &'m mut [u8],
    ) -> bool {
        let Some((kernels, fused)) = self.kernels.as_mut().zip(subgraph.fused.as_ref()) else {
            return false;
        };
        let (layer, rows_per_input) = (fused.layer(), subgraph.rows_per_input());
        let rows = assignments.iter().map(|it| (it.row, it.slot));
        kernels.take_input(&layer, cast_slice(input()));
        kernels.run(&layer, rows, rows_per_input, cast_slice_mut(output()));
        true
    }

    fn fetch<T: Pod>(&mut self, tensor: Tensor, dense: Option<usize>, to: &mut Vec<T>) {
        to.resize(tensor.bytes() / size_of::<T>(), T::zeroed());
        match dense {
            Some(dense) => self.queues[dense].fetch(tensor, cast_slice_mut(to)),
            None => tensor.read(cast_slice_mut(to)),
        }
    }

    /// The ids, token after token. The engine's are a view with gaps between the tokens.
    fn read_ids(
        &self,
        subgraph: &ExpertSubgraph,
        routing: RoutingShape,
        raw: &[i32],
    ) -> Result<Vec<usize>> {
        let layer = self.weights.layers[subgraph.layer].number;
        let (experts, ids) = (self.weights.experts, subgraph.ids);
        let read = |entry: usize| {
            let at = entry / routing.used * ids.stride(1) + entry % routing.used * ids.stride(0);
            let id = raw[at / size_of::<i32>()];
            let valid = usize::try_from(id).ok().filter(|&id| id < experts);
            valid.ok_or(Error::BadExpert { layer, id, experts })
        };
        (0..routing.entries()).map(read).collect()
    }

    fn partition(&mut self, layer: usize, ids: &[usize], is_prefill: bool) -> Partition {
        let mut partition = Partition::default();
        let Partition {
            resident,
            streamed,
            host,
        } = &mut partition;
        for (row, &id) in ids.iter().enumerate() {
            let expert = layer * self.weights.experts + id;
            let hot = self.residency.cache.find(expert);
            self.counts.uses += 1;
            self.counts.hits += u64::from(hot.is_some());
            match hot.or(self.residency.cold[expert]) {
                Some((buffer, slot)) => match resident.iter_mut().find(|it| it.0 == buffer) {
                    Some((_, assignments)) => assignments.push(Assignment { row, slot }),
                    None => resident.push((buffer, vec![Assignment { row, slot }])),
                },
                None => host.push(Assignment { row, slot: id }),
            }
        }
        // A choice that rests on timing would keep a frozen model from repeating its output.
        if (is_prefill && !self.pins.is_frozen())
            && let Some(stream) = &self.stream
            && let Some([buffer, _]) = stream.buffers(self.weights.layers[layer].layout)
        {
            let mut missed = std::mem::take(host);
            missed.sort_by_key(|it| it.slot);
            for (earlier, uses) in missed.chunk_by(|a, b| a.slot == b.slot).enumerate() {
                match stream
                    .costs
                    .favour_stream(uses.len(), earlier, buffer.slots)
                {
                    true => streamed.extend(uses),
                    false => host.extend(uses),
                }
            }
            host.sort_unstable_by_key(|it| it.row);
        }
        partition
    }

    fn record_host_time(
        &mut self,
        subgraph: &ExpertSubgraph,
        is_prefill: bool,
        uses: usize,
        start: Instant,
    ) {
        if let Some(stream) = self.stream.as_mut().filter(|_| is_prefill) {
            let layout = &self.weights.layouts[self.weights.layers[subgraph.layer].layout];
            (stream.costs).record_host(start.elapsed(), uses, layout.expert_bytes());
        }
    }

    /// `streamed` is sorted by expert. `is_local` if the stream goes to the dense device.
    fn stream(
        &mut self,
        run: &mut SubgraphRun,
        streamed: &[Assignment],
        is_local: bool,
    ) -> Result<()> {
        let Some(stream) = self.stream.as_mut().filter(|_| !streamed.is_empty()) else {
            return Ok(());
        };
        let (layer, queue) = (run.subgraph.layer, &mut self.queues[stream.queue]);
        let (layout, first) = (
            self.weights.layers[layer].layout,
            layer * self.weights.experts,
        );
        queue.wait();
        stream.switch_to(layout);
        let buffers = stream.buffers(layout).expect("`partition` checked");

        let start = Instant::now();
        let experts: Vec<&[Assignment]> = streamed.chunk_by(|a, b| a.slot == b.slot).collect();
        for (group, buffer) in experts.chunks(buffers[0].slots).zip(buffers.iter().cycle()) {
            let slots = || group.iter().enumerate();
            self.pins.stream(StreamUpload {
                experts: Vec::from_iter(slots().map(|(slot, uses)| (first + uses[0].slot, slot))),
                slot_tensors: buffer.tensors.clone(),
                backend: stream.copier.clone(),
            })?;
            // The other buffer's batch ran during that upload, and must end before the next one.
            queue.wait();
            let mut assignments: Vec<Assignment> = slots()
                .flat_map(|(slot, uses)| uses.iter().map(move |&it| Assignment { slot, ..it }))
                .collect();
            match is_local {
                true => start_local(queue, run, buffer, &mut assignments, false)?,
                false => start_via_host(queue, run, &buffer.tensors, None, &mut assignments)?,
            }
        }
        queue.wait();
        let bytes = self.weights.layouts[layout].expert_bytes();
        (stream.costs).record_stream(start.elapsed(), experts.len(), bytes);
        self.traffic[layer].streamed += experts.len() as u64;
        Ok(())
    }
}

/// On the dense device, which has the subgraph's input and output.
fn start_local(
    queue: &mut DeviceQueue,
    run: &SubgraphRun,
    buffer: &SlotBuffer,
    assignments: &mut [Assignment],
    may_write_all: bool,
) -> Result<()> {
    let (routing, capacity) = (run.routing, queue.capacity(&run.subgraph.program)?);
    // In a prefill, padding for the misses would cost more than picking out the hits.
    if (may_write_all && routing.entries() <= capacity)
        && (!run.is_prefill || assignments.len() == routing.entries())
        && let Some(batch) = ExpertBatch::in_place(assignments, routing, buffer.slots)
    {
        return queue.start_local(run, &buffer.tensors, &batch);
    }
    split(assignments, capacity)
        .try_for_each(|group| queue.start_local(run, &buffer.tensors, &ExpertBatch::list(group)))
}

/// Given the count of `slots` in `weights`, a decode step keeps its tokens, and pads with other slots.
fn start_via_host(
    queue: &mut DeviceQueue,
    run: &mut SubgraphRun,
    weights: &[Tensor],
    slots: Option<usize>,
    assignments: &mut [Assignment],
) -> Result<()> {
    let capacity = queue.capacity(&run.subgraph.program)?;
    if let Some(slots) = slots.filter(|_| !run.is_prefill)
        && let Some(batch) = ExpertBatch::compact(assignments, run.routing, slots)
        && batch.routing.entries() <= capacity
    {
        return queue.start_via_host(run, weights, batch);
    }
    split(assignments, capacity)
        .try_for_each(|group| queue.start_via_host(run, weights, ExpertBatch::list(group)))
}
