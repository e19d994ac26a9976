//! Runs expert batches on one device, or on the host's ggml back end, and moves their rows.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::Arc;

use berth_ggml::{Backend, Buffer, Device, Tensor, sys};

use crate::device_graph::{DeviceGraph, GraphBuilder, RowIo, Rows};
use crate::expert_batch::{ExpertBatch, RoutingShape};
use crate::program::FfnProgram;
use crate::subgraph::ExpertSubgraph;
use crate::{Error, Result};

const MOST_CACHED_GRAPHS: usize = 4096;
/// Up to this many separate copies are quicker than one copy and a kernel to spread it.
const MOST_ROW_COPIES: usize = 16;

/// What crossed between the host and the devices for a layer's experts. The bytes leave
/// out uploads of weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub subgraphs: u64,
    /// Times that the host waited for a device.
    pub waits: u64,
    pub bytes_to_host: u64,
    pub bytes_to_devices: u64,
    /// Experts that a prefill passed through a device.
    pub streamed: u64,
    /// The scratch memory that a token takes in one expert.
    pub scratch_per_use: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.subgraphs += other.subgraphs;
        self.waits += other.waits;
        self.bytes_to_host += other.bytes_to_host;
        self.bytes_to_devices += other.bytes_to_devices;
    }
}

/// One run of a subgraph, as the queues see it.
pub(crate) struct SubgraphRun<'r> {
    pub subgraph: &'r ExpertSubgraph,
    /// The same for equal programs, so that layers share graphs.
    pub program: usize,
    pub routing: RoutingShape,
    /// Only a prefill streams experts, and only other steps cache their graphs for the next.
    pub is_prefill: bool,
    /// A copy of the subgraph's input; empty unless some batch goes via the host.
    pub input: &'r [u8],
    /// The results that come via the host, laid out as the subgraph's output.
    pub results: &'r mut [u8],
}

impl SubgraphRun<'_> {
    fn input_row(&self, output_row: usize) -> usize {
        output_row / self.subgraph.rows_per_input()
    }

    fn result_bytes(&self) -> usize {
        self.subgraph.program.output_width() * size_of::<f32>()
    }
}

#[derive(PartialEq, Eq, Hash)]
struct GraphKey {
    weights: Tensor,
    program: usize,
    routing: RoutingShape,
    row_io: RowIo,
}

pub(crate) struct DeviceQueue {
    pub name: String,
    pub device: Device,
    pub traffic: Traffic,
    scratch: Option<Buffer>,
    /// Graphs of decoding, kept from step to step.
    cached: HashMap<GraphKey, Arc<DeviceGraph>>,
    /// The batch via the host that is running, with the output row of each of its entries.
    running: Option<(Arc<DeviceGraph>, Vec<Option<usize>>)>,
    /// What queued copies still read.
    sent: Vec<Vec<u8>>,
    received: Vec<u8>,
    backend: Arc<Backend>,
    /// Vulkan may put a copy on a queue of its own, which does not wait for earlier graphs.
    copies_overtake: bool,
    /// Graphs queued since the last wait. Vulkan looks at their tensors until then.
    queued: Vec<Arc<DeviceGraph>>,
}

fn indices(values: impl Iterator<Item = usize>) -> Vec<u8> {
    values
        .flat_map(|value| (value as i32).to_ne_bytes())
        .collect()
}

fn gather(table: &[u8], row_bytes: usize, rows: impl ExactSizeIterator<Item = usize>) -> Vec<u8> {
    let mut gathered = Vec::with_capacity(rows.len() * row_bytes);
    rows.for_each(|row| gathered.extend_from_slice(&table[row * row_bytes..][..row_bytes]));
    gathered
}

impl DeviceQueue {
    pub(crate) fn new(
        name: &str,
        device: Device,
        backend: Arc<Backend>,
        scratch: u64,
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            device,
            traffic: Traffic::default(),
            scratch: (scratch > 0)
                .then(|| device.buffer_type().allocate(scratch as usize))
                .transpose()?,
            cached: HashMap::new(),
            running: None,
            sent: Vec::new(),
            received: Vec::new(),
            backend,
            copies_overtake: device.is_vulkan(),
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
            entries => Ok(entries),
        }
    }

    pub(crate) fn wait(&mut self) {
        self.backend.synchronize();
        self.queued.clear();
        self.sent.clear();
        self.traffic.waits += 1;
    }

    /// Waits for all queued work, and copies a tensor on this device to `to`.
    pub(crate) fn fetch(&mut self, tensor: Tensor, to: &mut [u8]) {
        let (data, size) = (to.as_mut_ptr().cast(), to.len());
        // SAFETY: the tensor lies on this device, and `to` is not touched until after the wait.
        unsafe {
            sys::ggml_backend_tensor_get_async(*self.backend.lock(), tensor.raw(), data, 0, size)
        };
        self.traffic.bytes_to_host += to.len() as u64;
        self.wait();
    }

    fn send(&mut self, tensor: Tensor, offset: usize, bytes: Vec<u8>) {
        // A queued graph still reads the scratch memory, and may write these very rows.
        if self.copies_overtake && !self.queued.is_empty() {
            self.wait();
        }
        // SAFETY: the tensor lies on this device, and `sent` keeps the bytes until the next wait.
        unsafe { self.backend.write_async(tensor, offset, &bytes) };
        self.traffic.bytes_to_devices += bytes.len() as u64;
        self.sent.push(bytes);
    }

    /// Queues a graph whose tensors all lie on this device.
    pub(crate) fn compute(&mut self, graph: *mut sys::ggml_cgraph) -> Result<()> {
        // SAFETY: the graph is the engine's, or is kept until the next wait.
        match unsafe { sys::ggml_backend_graph_compute_async(*self.backend.lock(), graph) } {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            _ => Err(Error::DeviceFailed(self.name.clone())),
        }
    }

    fn enqueue(&mut self, graph: Arc<DeviceGraph>) -> Result<()> {
        let raw = graph.raw();
        self.queued.push(graph);
        self.compute(raw)
    }

    fn build(
        &self,
        nodes: usize,
        build: impl FnOnce(GraphBuilder) -> Option<DeviceGraph>,
    ) -> Result<DeviceGraph> {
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
            None => Ok(graph),
        }
    }

    /// Queues a batch's graph after its slots and its other inputs.
    fn start(
        &mut self,
        run: &SubgraphRun,
        weights: &[Tensor],
        batch: &ExpertBatch,
        row_io: RowIo,
        inputs: Vec<Vec<u8>>,
    ) -> Result<Arc<DeviceGraph>> {
        let key = GraphKey {
            weights: weights[0],
            program: run.program,
            routing: batch.routing,
            row_io,
        };
        let graph = match self.cached.get(&key) {
            Some(graph) => graph.clone(),
            None => {
                let program = &run.subgraph.program;
                let graph = Arc::new(self.build(program.nodes.len(), |builder| {
                    builder.batch(program, weights, batch.routing, row_io)
                })?);
                if !run.is_prefill {
                    if self.cached.len() >= MOST_CACHED_GRAPHS {
                        self.cached.clear();
                    }
                    graph.mark_reusable();
                    self.cached.insert(key, graph.clone());
                }
                graph
            }
        };
        let ids = std::iter::once(indices(batch.slots.iter().copied()));
        for (&tensor, bytes) in graph.inputs.iter().zip(ids.chain(inputs)) {
            self.send(tensor, 0, bytes);
        }
        self.enqueue(graph.clone())?;
        Ok(graph)
    }

    /// Starts a batch on the dense device, where its rows go straight into the output.
    pub(crate) fn start_local(
        &mut self,
        run: &SubgraphRun,
        weights: &[Tensor],
        batch: &ExpertBatch,
    ) -> Result<()> {
        let (input, output) = (Rows::of(run.subgraph.input), Rows::of(run.subgraph.output));
        let rows = || batch.rows.iter().flatten().copied();
        let (row_io, numbers) = if batch.keeps_tokens {
            (RowIo::InPlace { input, output }, Vec::new())
        } else {
            let inputs = indices(rows().map(|row| run.input_row(row)));
            (
                RowIo::Indexed { input, output },
                vec![inputs, indices(rows())],
            )
        };
        self.start(run, weights, batch, row_io, numbers).map(drop)
    }

    /// Starts a batch whose rows travel through the host. [`Self::collect`] brings them back.
    pub(crate) fn start_via_host(
        &mut self,
        run: &mut SubgraphRun,
        weights: &[Tensor],
        batch: ExpertBatch,
    ) -> Result<()> {
        self.collect(run);
        let program = &run.subgraph.program;
        let (inputs, rows) = if batch.keeps_tokens && !program.input_per_assignment {
            (1, run.input.to_vec())
        } else {
            let rows = batch.rows.iter().map(|row| run.input_row(row.unwrap_or(0)));
            (
                batch.routing.used,
                gather(run.input, program.input_width * size_of::<f32>(), rows),
            )
        };
        let graph = self.start(run, weights, &batch, RowIo::ViaHost { inputs }, vec![rows])?;
        self.running = Some((graph, batch.rows));
        Ok(())
    }

    /// Waits for the batch via the host, if one is running, and puts its rows in the run's results.
    /// The copy is not queued earlier because CUDA would block in it until the batch is done.
    pub(crate) fn collect(&mut self, run: &mut SubgraphRun) {
        let Some((graph, rows)) = self.running.take() else {
            return;
        };
        let (mut received, bytes) = (std::mem::take(&mut self.received), run.result_bytes());
        received.resize(graph.output.bytes(), 0);
        self.fetch(graph.output, &mut received);
        for (row, result) in rows.into_iter().zip(received.chunks(bytes)) {
            if let Some(row) = row {
                run.results[row * bytes..][..bytes].copy_from_slice(result);
            }
        }
        self.received = received;
    }

    /// Writes these rows of the run's results, given in order, into the subgraph's output here.
    pub(crate) fn write_results(&mut self, run: &SubgraphRun, rows: &[usize]) -> Result<()> {
        let (output, bytes) = (run.subgraph.output, run.result_bytes());
        let ranges = rows.chunk_by(|row, next| row + 1 == *next);
        if ranges.clone().count() <= MOST_ROW_COPIES {
            for range in ranges {
                let (offset, size) = (range[0] * bytes, range.len() * bytes);
                self.send(output, offset, run.results[offset..][..size].to_vec());
            }
            return Ok(());
        }
        let program = &run.subgraph.program;
        for group in rows.chunks(self.capacity(program)?) {
            let merge = self.build(0, |builder| {
                builder.merge(Rows::of(output), program.output_width(), group.len())
            })?;
            let results = gather(run.results, bytes, group.iter().copied());
            self.send(merge.inputs[0], 0, results);
            self.send(merge.inputs[1], 0, indices(group.iter().copied()));
            self.enqueue(Arc::new(merge))?;
        }
        Ok(())
    }

    /// Forgets a batch that a failed subgraph left running.
    pub(crate) fn abandon(&mut self) {
        self.running = None;
        self.wait();
    }
}

impl Drop for DeviceQueue {
    fn drop(&mut self) {
        // Queued work still uses `sent` and the scratch memory.
        if !self.sent.is_empty() {
            self.backend.synchronize();
        }
    }
}
