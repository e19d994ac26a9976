//! Runs expert batches on one device, or on the host's ggml back end, and moves their rows.

use std::collections::HashMap;
use std::sync::Arc;

use berth_ggml::{Backend, Buffer, Device, Event, Tensor, sys};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::device_graph::{DeviceGraph, GraphBuilder, RowIo, Rows, SlotSource};
use crate::expert_batch::{Assignment, ExpertBatch, RoutingShape, split};
use crate::mailbox::Mailbox;
use crate::program::FfnProgram;
use crate::run::{Results, SubgraphRun};
use crate::traffic::Traffic;
use crate::{Error, Result};

const MOST_CACHED_GRAPHS: usize = 4096;
/// Up to this many separate copies are quicker than one copy and a kernel to spread it.
const MOST_ROW_COPIES: usize = 16;
/// CUDA puts a pageable copy of up to this size in the queue itself, and waits for a larger one.
const LARGEST_QUEUED_COPY: usize = 64 << 10;
/// CUDA's products keep four bytes for each token in shared memory, of which a card may have 48 KiB.
const MOST_ENTRIES: usize = 8192;

#[derive(PartialEq, Eq, Hash)]
struct GraphKey {
    weights: Tensor,
    /// An index into the queue's programs, so that layers with equal ones share graphs.
    program: usize,
    routing: RoutingShape,
    row_io: RowIo,
}

/// Copies to the host that have been queued: each one's room in the mailbox, and where it goes then.
pub(crate) struct Request<'t> {
    copies: Vec<(*mut [u8], &'t mut [u8])>,
    graphs_before: usize,
}

pub(crate) struct DeviceQueue {
    pub name: String,
    pub device: Device,
    pub backend: Arc<Backend>,
    pub traffic: Traffic,
    pub mailbox: Mailbox,
    /// What [`Self::collect`] has brought back.
    pub results: Results,
    scratch: Option<Buffer>,
    programs: Vec<FfnProgram>,
    /// Graphs of decoding, kept from step to step.
    cached: HashMap<GraphKey, Arc<DeviceGraph>>,
    /// The batch via the host that is running, with the output row of each of its entries.
    running: Option<(Arc<DeviceGraph>, Vec<Option<usize>>)>,
    received: Vec<f32>,
    requested: Event,
    is_vulkan: bool,
    /// Graphs that the back end may still read.
    queued: Vec<Arc<DeviceGraph>>,
}

fn indices(values: impl Iterator<Item = usize>) -> Vec<i32> {
    values.map(|value| value as i32).collect()
}

impl DeviceQueue {
    pub(crate) fn new(
        name: &str,
        device: Device,
        backend: Arc<Backend>,
        scratch: u64,
        mailbox: u64,
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            device,
            backend,
            traffic: Traffic::default(),
            mailbox: Mailbox::new(device, mailbox)?,
            results: Results::default(),
            scratch: (scratch > 0)
                .then(|| device.buffer_type().allocate(scratch as usize))
                .transpose()?,
            programs: Vec::new(),
            cached: HashMap::new(),
            running: None,
            received: Vec::new(),
            requested: Event::new(device),
            is_vulkan: device.is_vulkan(),
            queued: Vec::new(),
        })
    }

    /// The most entries that one batch may have.
    pub(crate) fn capacity(&self, program: &FfnProgram) -> Result<usize> {
        let alignment =
            GraphBuilder::tensors(program.nodes.len()) * self.device.buffer_type().alignment();
        let scratch = self.scratch.as_ref().map_or(0, Buffer::size);
        match scratch.saturating_sub(alignment) / program.scratch_per_assignment() {
            0 => Err(Error::NoScratch(self.name.clone())),
            entries => Ok(entries.min(MOST_ENTRIES)),
        }
    }

    /// Whether one batch can have the subgraph's own shape.
    pub(crate) fn takes_whole(&self, run: &SubgraphRun) -> bool {
        let fits = |capacity| run.routing.entries() <= capacity;
        !run.is_prefill && self.capacity(&run.subgraph.program).is_ok_and(fits)
    }

    /// Waits for what is still queued, and lets go of its memory.
    pub(crate) fn settle(&mut self) {
        if !self.queued.is_empty() || !self.mailbox.is_empty() {
            self.backend.synchronize();
            self.queued.clear();
            self.mailbox.clear();
        }
    }

    /// Queues copies of tensors on this device. Nothing may be sent before [`Self::receive`].
    pub(crate) fn request<'t>(&mut self, wanted: Vec<(Tensor, &'t mut [u8])>) -> Request<'t> {
        let copy = |(tensor, to): (Tensor, &'t mut [u8])| {
            let room = self.mailbox.take(to.len());
            // SAFETY: the tensor lies on this device, and the mailbox is cleared only after a wait.
            unsafe { self.backend.read_async(tensor, room) };
            self.traffic.bytes_to_host += to.len() as u64;
            (room, to)
        };
        let copies = wanted.into_iter().map(copy).collect();
        self.requested.record(&self.backend);
        Request {
            copies,
            graphs_before: self.queued.len(),
        }
    }

    /// Waits for the copies, and not for graphs that were queued after them.
    pub(crate) fn receive(&mut self, request: Request) {
        self.requested.synchronize();
        self.traffic.waits += 1;
        for (from, to) in request.copies {
            // SAFETY: the copy has ended, and nothing has cleared the mailbox since the request.
            to.copy_from_slice(unsafe { &*from });
        }
        // Vulkan looks at a graph's tensors until the whole queue has been waited for.
        if !self.is_vulkan {
            self.queued.drain(..request.graphs_before);
        }
        self.mailbox.clear();
    }

    pub(crate) fn send(&mut self, run: &SubgraphRun, tensor: Tensor, offset: usize, bytes: &[u8]) {
        // Vulkan may put a copy on a queue of its own, where it overtakes a graph that still reads
        // the scratch memory or writes these very rows.
        if self.is_vulkan && !self.queued.is_empty() {
            self.settle();
            self.traffic.waits += 1;
        }
        self.traffic.bytes_to_devices += bytes.len() as u64;
        if run.is_prefill && bytes.len() > LARGEST_QUEUED_COPY {
            // SAFETY: the tensor lies on this device, and the wait follows.
            unsafe { self.backend.write_async(tensor, offset, bytes) };
            self.traffic.waits += 1;
            return self.backend.synchronize();
        }
        // In a prefill, a pinned copy would wait behind the uploads.
        let room = match run.is_prefill {
            true => self.mailbox.pageable(bytes.len()),
            false => self.mailbox.take(bytes.len()),
        };
        // SAFETY: the room is ours and stays until the next wait; the tensor lies on this device.
        unsafe {
            (*room).copy_from_slice(bytes);
            self.backend.write_async(tensor, offset, &*room);
        }
    }

    /// Queues a graph whose tensors all lie on this device.
    pub(crate) fn compute(&mut self, graph: *mut sys::ggml_cgraph) -> Result<()> {
        // SAFETY: the graph is the engine's, or is kept until the next wait.
        match unsafe { sys::ggml_backend_graph_compute_async(*self.backend.lock(), graph) } {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            _ => Err(Error::DeviceFailed(self.name.clone())),
        }
    }

    /// Queues a graph after the values of its first inputs.
    pub(crate) fn enqueue(
        &mut self,
        run: &SubgraphRun,
        graph: Arc<DeviceGraph>,
        inputs: &[&[u8]],
    ) -> Result<()> {
        for (&tensor, bytes) in graph.inputs.iter().zip(inputs) {
            self.send(run, tensor, 0, bytes);
        }
        let raw = graph.raw();
        self.queued.push(graph);
        self.compute(raw)
    }

    fn build(
        &self,
        nodes: usize,
        build: impl FnOnce(GraphBuilder) -> Option<DeviceGraph>,
    ) -> Result<Arc<DeviceGraph>> {
        let builder = self
            .scratch
            .as_ref()
            .map(|scratch| GraphBuilder::new(scratch, self.device.buffer_type(), nodes));
        let graph = builder
            .and_then(build)
            .ok_or_else(|| Error::NoScratch(self.name.clone()))?;
        let is_refused = |node: &Tensor| !node.is_view() && !self.device.supports(*node);
        match graph.nodes().into_iter().find(is_refused) {
            Some(node) => Err(Error::Unsupported {
                device: self.name.clone(),
                operation: node.operation_name(),
            }),
            None => Ok(Arc::new(graph)),
        }
    }

    fn graph(
        &mut self,
        run: &SubgraphRun,
        weights: &[Tensor],
        routing: RoutingShape,
        row_io: RowIo,
    ) -> Result<Arc<DeviceGraph>> {
        let program = &run.subgraph.program;
        let known = self.programs.iter().position(|it| it == program);
        let key = GraphKey {
            weights: weights[0],
            program: known.unwrap_or_else(|| {
                self.programs.push(program.clone());
                self.programs.len() - 1
            }),
            routing,
            row_io,
        };
        if let Some(graph) = self.cached.get(&key) {
            return Ok(graph.clone());
        }
        let graph = self.build(program.nodes.len(), |builder| {
            builder.batch(program, weights, routing, row_io)
        })?;
        if !run.is_prefill {
            if self.cached.len() >= MOST_CACHED_GRAPHS {
                self.cached.clear();
            }
            graph.mark_reusable();
            self.cached.insert(key, graph.clone());
        }
        Ok(graph)
    }

    /// The graph that writes every row of the subgraph's output, on the dense device.
    pub(crate) fn whole(
        &mut self,
        run: &SubgraphRun,
        weights: &[Tensor],
        slots: SlotSource,
    ) -> Result<Arc<DeviceGraph>> {
        let (input, output) = (Rows::of(run.subgraph.input), Rows::of(run.subgraph.output));
        self.graph(
            run,
            weights,
            run.routing,
            RowIo::InPlace {
                input,
                output,
                slots,
            },
        )
    }

    /// Starts a batch. If this is the dense device, its rows go straight into the output. Else they
    /// travel through the host, and [`Self::collect`] brings them back.
    pub(crate) fn start(
        &mut self,
        run: &SubgraphRun,
        weights: &[Tensor],
        batch: ExpertBatch,
        is_dense: bool,
    ) -> Result<()> {
        let slots = indices(batch.slots.iter().copied());
        let input_rows = batch.rows.iter().map(|row| run.input_row(row.unwrap_or(0)));
        if is_dense {
            let (input, output) = (Rows::of(run.subgraph.input), Rows::of(run.subgraph.output));
            let (from, to) = (
                indices(input_rows),
                indices(batch.rows.iter().flatten().copied()),
            );
            let row_io = RowIo::Indexed {
                input,
                output,
                written: to.len(),
            };
            let graph = self.graph(run, weights, batch.routing, row_io)?;
            return self.enqueue(run, graph, &[&slots, &from, &to].map(|it| cast_slice(it)));
        }

        self.collect(run);
        let program = &run.subgraph.program;
        let (inputs, rows) = if batch.keeps_tokens && !program.input_per_assignment {
            (1, run.input.to_vec())
        } else {
            let width = program.input_width;
            let rows = input_rows.map(|row| &run.input[row * width..][..width]);
            (batch.routing.used, Vec::from_iter(rows).concat())
        };
        let graph = self.graph(run, weights, batch.routing, RowIo::ViaHost { inputs })?;
        self.enqueue(run, graph.clone(), &[cast_slice(&slots), cast_slice(&rows)])?;
        self.running = Some((graph, batch.rows));
        Ok(())
    }

    /// Starts these assignments in as few batches as can be. Given the count of `slots` in
    /// `weights`, a decode step via the host keeps its tokens, and pads with other slots.
    pub(crate) fn start_all(
        &mut self,
        run: &SubgraphRun,
        (weights, slots): (&[Tensor], Option<usize>),
        assignments: &mut [Assignment],
        is_dense: bool,
    ) -> Result<()> {
        let capacity = self.capacity(&run.subgraph.program)?;
        if let Some(slots) = slots.filter(|_| !run.is_prefill && !is_dense)
            && let Some(batch) = ExpertBatch::compact(assignments, run.routing, slots)
            && batch.routing.entries() <= capacity
        {
            return self.start(run, weights, batch, false);
        }
        split(assignments, capacity)
            .try_for_each(|group| self.start(run, weights, ExpertBatch::list(group), is_dense))
    }

    /// Queues a copy of these slots of one slot buffer to the first slots of another.
    pub(crate) fn gather(
        &mut self,
        run: &SubgraphRun,
        [from, to]: [(&[Tensor], usize); 2],
        slots: &[usize],
    ) -> Result<()> {
        let graph = self.build(from.0.len(), |builder| {
            builder.gather(from, to, slots.len())
        })?;
        self.enqueue(run, graph, &[cast_slice(&indices(slots.iter().copied()))])
    }

    /// Waits for the batch via the host, if one is running, and adds its rows to the results.
    /// The copy is not queued earlier because a pageable one would block until the batch is done.
    pub(crate) fn collect(&mut self, run: &SubgraphRun) {
        let Some((graph, rows)) = self.running.take() else {
            return;
        };
        let (mut received, width) = (std::mem::take(&mut self.received), run.output_width());
        received.resize(rows.len() * width, 0.0);
        let request = self.request(vec![(graph.output, cast_slice_mut(&mut received))]);
        self.receive(request);
        for (row, values) in rows.into_iter().zip(received.chunks(width)) {
            if row.is_some() {
                self.results.add(row, width).copy_from_slice(values);
            }
        }
        self.received = received;
    }

    /// Writes results into the subgraph's output, which lies here.
    pub(crate) fn write_results(&mut self, run: &SubgraphRun, results: &Results) -> Result<()> {
        let (output, width) = (run.subgraph.output, run.output_width());
        let (mut values, bytes) = (cast_slice(results.values(width)), width * size_of::<f32>());
        let mut next = |rows: &[usize]| values.split_off(..rows.len() * bytes).expect("they match");
        let ranges = results.rows.chunk_by(|row, next| row + 1 == *next);
        if ranges.clone().count() <= MOST_ROW_COPIES || self.scratch.is_none() {
            ranges.for_each(|range| self.send(run, output, range[0] * bytes, next(range)));
            return Ok(());
        }
        for group in results.rows.chunks(self.capacity(&run.subgraph.program)?) {
            let merge = self.build(0, |builder| {
                builder.merge(Rows::of(output), width, group.len())
            })?;
            let numbers = indices(group.iter().copied());
            self.enqueue(run, merge, &[next(group), cast_slice(&numbers)])?;
        }
        Ok(())
    }

    /// Forgets what a failed or made-up subgraph has left.
    pub(crate) fn abandon(&mut self) {
        self.settle();
        self.running = None;
        self.results.rows.clear();
        self.cached.clear();
    }
}

impl Drop for DeviceQueue {
    fn drop(&mut self) {
        // Queued work still uses the mailbox and the scratch memory.
        self.settle();
    }
}
