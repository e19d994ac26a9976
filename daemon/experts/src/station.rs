//! A device, or the host, as a place that runs jobs.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::Arc;

use berth_ggml::{Backend, Buffer, Device, sys};

use crate::program::Program;
use crate::region::Region;
use crate::replay::{Builder, Replay, Rows, Wiring};
use crate::share::{Grid, Job};
use crate::{Error, Result};
use berth_ggml::Tensor;

const MOST_KEPT_GRAPHS: usize = 4096;
/// Up to this many separate copies are quicker than one copy and a kernel to spread it.
const MOST_ROW_COPIES: usize = 16;

/// What crossed between the host and the devices for a layer's experts. The bytes leave
/// out uploads of weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub regions: u64,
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
        self.regions += other.regions;
        self.waits += other.waits;
        self.bytes_to_host += other.bytes_to_host;
        self.bytes_to_devices += other.bytes_to_devices;
    }
}

/// A region as the stations see it.
pub(crate) struct Work<'r> {
    pub region: &'r Region,
    /// The same for equal programs, so that layers share graphs.
    pub program: usize,
    pub grid: Grid,
    pub is_prefill: bool,
    /// A copy of the region's input; empty unless some job is carried.
    pub input: &'r [u8],
    /// The carried jobs' results, laid out as the region's output.
    pub results: &'r mut [u8],
}

impl Work<'_> {
    fn input_row(&self, output_row: usize) -> usize {
        output_row / self.region.rows_per_input()
    }

    fn result_bytes(&self) -> usize {
        self.region.program.output_width() * size_of::<f32>()
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    bank: Tensor,
    program: usize,
    grid: Grid,
    wiring: Wiring,
}

pub(crate) struct Station {
    pub name: String,
    pub device: Device,
    pub traffic: Traffic,
    scratch: Option<Buffer>,
    /// Graphs of decoding, kept from step to step.
    kept: HashMap<Key, Arc<Replay>>,
    /// The carried job that is running, with the output row of each of its cells.
    running: Option<(Arc<Replay>, Vec<Option<usize>>)>,
    /// What queued copies still read.
    outbox: Vec<Vec<u8>>,
    inbox: Vec<u8>,
    queue: Arc<Backend>,
    /// Vulkan may put a copy on a queue of its own, which does not wait for earlier graphs.
    copies_overtake: bool,
    /// Graphs queued since the last wait. Vulkan looks at their tensors until then.
    queued: Vec<Arc<Replay>>,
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

impl Station {
    pub(crate) fn new(
        name: &str,
        device: Device,
        queue: Arc<Backend>,
        scratch: u64,
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            device,
            traffic: Traffic::default(),
            scratch: (scratch > 0)
                .then(|| device.buffer_type().allocate(scratch as usize))
                .transpose()?,
            kept: HashMap::new(),
            running: None,
            outbox: Vec::new(),
            inbox: Vec::new(),
            queue,
            copies_overtake: device.is_vulkan(),
            queued: Vec::new(),
        })
    }

    /// The most cells that one job may have.
    pub(crate) fn capacity(&self, program: &Program) -> Result<usize> {
        let alignment =
            Builder::tensors(program.steps.len()) * self.device.buffer_type().alignment();
        let cells = self
            .scratch
            .as_ref()
            .map_or(0, Buffer::size)
            .saturating_sub(alignment)
            / program.pair_bytes();
        Some(cells)
            .filter(|&cells| cells > 0)
            .ok_or_else(|| Error::NoScratch(self.name.clone()))
    }

    pub(crate) fn wait(&mut self) {
        self.queue.synchronize();
        self.queued.clear();
        self.outbox.clear();
        self.traffic.waits += 1;
    }

    /// Waits for all queued work, and copies a tensor on this device to `to`.
    pub(crate) fn fetch(&mut self, tensor: Tensor, to: &mut [u8]) {
        // SAFETY: the tensor lies on this device, and `to` is not touched until after the wait.
        unsafe {
            sys::ggml_backend_tensor_get_async(
                *self.queue.lock(),
                tensor.raw(),
                to.as_mut_ptr().cast(),
                0,
                to.len(),
            )
        };
        self.traffic.bytes_to_host += to.len() as u64;
        self.wait();
    }

    fn send(&mut self, tensor: Tensor, offset: usize, bytes: Vec<u8>) {
        // A queued graph still reads the scratch memory, and may write these very rows.
        if self.copies_overtake && !self.queued.is_empty() {
            self.wait();
        }
        // SAFETY: the tensor lies on this device, and the outbox keeps the bytes until the next wait.
        unsafe {
            sys::ggml_backend_tensor_set_async(
                *self.queue.lock(),
                tensor.raw(),
                bytes.as_ptr().cast(),
                offset,
                bytes.len(),
            )
        };
        self.traffic.bytes_to_devices += bytes.len() as u64;
        self.outbox.push(bytes);
    }

    /// Queues a graph whose tensors all lie on this device.
    pub(crate) fn compute(&mut self, graph: *mut sys::ggml_cgraph) -> Result<()> {
        // SAFETY: the graph is the engine's, or is kept until the next wait.
        match unsafe { sys::ggml_backend_graph_compute_async(*self.queue.lock(), graph) } {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            _ => Err(Error::DeviceFailed(self.name.clone())),
        }
    }

    fn enqueue(&mut self, replay: Arc<Replay>) -> Result<()> {
        let graph = replay.graph();
        self.queued.push(replay);
        self.compute(graph)
    }

    fn build(&self, steps: usize, build: impl FnOnce(Builder) -> Option<Replay>) -> Result<Replay> {
        let builder = self
            .scratch
            .as_ref()
            .map(|scratch| Builder::new(scratch, self.device.buffer_type(), steps));
        let replay = builder
            .and_then(build)
            .ok_or_else(|| Error::NoScratch(self.name.clone()))?;
        match replay
            .nodes()
            .into_iter()
            .find(|node| !node.is_view() && !self.device.supports(*node))
        {
            Some(node) => Err(Error::Unsupported {
                device: self.name.clone(),
                operation: node.operation_name(),
            }),
            None => Ok(replay),
        }
    }

    /// Queues a job's graph after its slots and its other inputs.
    fn start(
        &mut self,
        work: &Work,
        bank: &[Tensor],
        job: &Job,
        wiring: Wiring,
        inputs: Vec<Vec<u8>>,
    ) -> Result<Arc<Replay>> {
        let key = Key {
            bank: bank[0],
            program: work.program,
            grid: job.grid,
            wiring,
        };
        let replay = match self.kept.get(&key) {
            Some(replay) => replay.clone(),
            None => {
                let program = &work.region.program;
                let replay = Arc::new(self.build(program.steps.len(), |builder| {
                    builder.job(program, bank, job.grid, wiring)
                })?);
                if !work.is_prefill {
                    if self.kept.len() >= MOST_KEPT_GRAPHS {
                        self.kept.clear();
                    }
                    replay.mark_kept();
                    self.kept.insert(key, replay.clone());
                }
                replay
            }
        };
        for (&tensor, bytes) in replay.inputs.iter().zip(
            [indices(job.slots.iter().copied())]
                .into_iter()
                .chain(inputs),
        ) {
            self.send(tensor, 0, bytes);
        }
        self.enqueue(replay.clone())?;
        Ok(replay)
    }

    /// Starts a job on the region's own device, where its rows go straight into the output.
    pub(crate) fn start_at_home(&mut self, work: &Work, bank: &[Tensor], job: &Job) -> Result<()> {
        let (input, output) = (Rows::of(work.region.input), Rows::of(work.region.output));
        if job.keeps_tokens {
            return self
                .start(
                    work,
                    bank,
                    job,
                    Wiring::InPlace { input, output },
                    Vec::new(),
                )
                .map(drop);
        }
        let rows = || job.rows.iter().flatten().copied();
        let numbers = vec![
            indices(rows().map(|row| work.input_row(row))),
            indices(rows()),
        ];
        self.start(work, bank, job, Wiring::Picked { input, output }, numbers)
            .map(drop)
    }

    /// Starts a job whose rows travel through the host. [`Self::collect`] brings them back.
    pub(crate) fn start_carried(
        &mut self,
        work: &mut Work,
        bank: &[Tensor],
        job: Job,
    ) -> Result<()> {
        self.collect(work);
        let program = &work.region.program;
        let (inputs, rows) = if job.keeps_tokens && !program.input_per_pair {
            (1, work.input.to_vec())
        } else {
            let rows = job.rows.iter().map(|row| work.input_row(row.unwrap_or(0)));
            (
                job.grid.used,
                gather(work.input, program.input_width * size_of::<f32>(), rows),
            )
        };
        let replay = self.start(work, bank, &job, Wiring::Carried { inputs }, vec![rows])?;
        self.running = Some((replay, job.rows));
        Ok(())
    }

    /// Waits for the carried job, if one is running, and files its rows under the work's results.
    /// The copy is not queued earlier because CUDA would block in it until the job is done.
    pub(crate) fn collect(&mut self, work: &mut Work) {
        let Some((replay, rows)) = self.running.take() else {
            return;
        };
        let (mut inbox, bytes) = (std::mem::take(&mut self.inbox), work.result_bytes());
        inbox.resize(replay.output.bytes(), 0);
        self.fetch(replay.output, &mut inbox);
        for (row, result) in rows.into_iter().zip(inbox.chunks(bytes)) {
            if let Some(row) = row {
                work.results[row * bytes..][..bytes].copy_from_slice(result);
            }
        }
        self.inbox = inbox;
    }

    /// Writes these rows of the work's results, given in order, into the region's output here.
    pub(crate) fn deliver(&mut self, work: &Work, rows: &[usize]) -> Result<()> {
        let (output, bytes) = (work.region.output, work.result_bytes());
        let runs = rows.chunk_by(|row, next| row + 1 == *next);
        if runs.clone().count() <= MOST_ROW_COPIES {
            for run in runs {
                self.send(
                    output,
                    run[0] * bytes,
                    work.results[run[0] * bytes..][..run.len() * bytes].to_vec(),
                );
            }
            return Ok(());
        }
        let program = &work.region.program;
        for round in rows.chunks(self.capacity(program)?) {
            let merge = self.build(0, |builder| {
                builder.merge(Rows::of(output), program.output_width(), round.len())
            })?;
            self.send(
                merge.inputs[0],
                0,
                gather(work.results, bytes, round.iter().copied()),
            );
            self.send(merge.inputs[1], 0, indices(round.iter().copied()));
            self.enqueue(Arc::new(merge))?;
        }
        Ok(())
    }

    /// Forgets a job that a failed region left running.
    pub(crate) fn abandon(&mut self) {
        self.running = None;
        self.wait();
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        // Queued work still uses the outbox and the scratch memory.
        if !self.outbox.is_empty() {
            self.queue.synchronize();
        }
    }
}
