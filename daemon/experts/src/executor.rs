//! Sets the executor up for a loaded model, and updates its cache between steps.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_api::CacheCounts;
use berth_ggml::{Backend, Device, Model, Tensor};
use berth_kernels::Kernels;
use berth_pin::{Backing, CudaRegistry, PinSetup, Pins};
use berth_scheduler::StepKind;

use crate::Result;
use crate::adapter::Adapters;
use crate::allocation::{Allocation, ExpertBytes, PlacedDevice, SlotBufferSpec};
use crate::cache::Upload;
use crate::device_queue::{DeviceQueue, Traffic};
use crate::dispatch::Dispatcher;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::pin_thread::{Message, PinControl, PinInbox, PinThread, set_pin_order};
use crate::slot_buffer::SlotBuffer;
use crate::stream::{Stream, Streaming};
use crate::weights::{self, ExpertLayout, ExpertWeights};

/// How often the pins and the saved heat catch up while a model is busy.
const SEND_HEAT_EVERY: Duration = Duration::from_secs(2);

pub struct ExecutorOptions<'p> {
    /// Every device that runs dense layers has to be among them.
    pub devices: Vec<PlacedDevice<'p>>,
    pub threads: u32,
    pub host_scratch: u64,
    /// How many experts a token uses in each layer.
    pub experts_used: u32,
    pub backing: Backing,
    /// What the engine has page-locked by itself.
    pub engine_pins: u64,
    pub pin_inbox: PinInbox,
    pub heat_file: Option<PathBuf>,
}

/// While it lives, the model's contexts can run steps.
pub struct Executor {
    adapters: Adapters,
    pins: PinControl,
    pin_thread: Option<JoinHandle<()>>,
    uploaded: Receiver<(Upload, bool)>,
    expert_bytes: ExpertBytes,
    /// When the heat last went to the pin thread, and the count of uses then.
    heat_sent: (Instant, u64),
    /// The pins and the dispatcher point into its weights.
    _model: Arc<Model>,
}

impl Executor {
    /// Fills the devices. The experts are then pinned in the background, as far as the lease allows.
    /// `progress` gets the fraction done, from 0 to 1.
    pub fn start(
        adapters: Adapters,
        model: &Arc<Model>,
        options: ExecutorOptions,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self> {
        let (shared, devices) = (adapters.0, &options.devices);
        // A second would free the slots that the first one's pin thread writes to.
        assert!(shared.state().dispatcher.is_none(), "one executor a model");
        let weights = ExpertWeights::find(model, shared.weights_type)?;
        let numbers: Vec<u32> = weights.layers.iter().map(|layer| layer.number).collect();
        let (heat_file, heat) = match options.heat_file.as_ref().filter(|_| !numbers.is_empty()) {
            Some(path) => {
                let (file, heat) = HeatFile::open(path, numbers, weights.experts);
                (Some(file), heat)
            }
            None => (None, Heat::new(numbers.len(), weights.experts)),
        };
        let allocation =
            Allocation::new(&weights, devices, |it| adapters.0.dense_device(it), &heat)?;

        let queue = |&(placed, device): &PlacedDevice| {
            DeviceQueue::new(
                &placed.name,
                device,
                shared.backend(device)?,
                placed.scratch,
            )
        };
        let queues = devices.iter().map(queue).collect::<Result<_>>()?;
        let cpu = Device::cpu()?;
        let all_threads = Arc::new(Backend::new(cpu, options.threads)?);
        let host = DeviceQueue::new("host", cpu, all_threads, options.host_scratch)?;
        let kernels = (shared.instructions).map(|set| Kernels::new(set, options.threads as usize));
        let mut buffers = Vec::new();
        for spec in &allocation.buffers {
            let (layout, (_, device)) = (&weights.layouts[spec.layout], devices[spec.device]);
            let buffer = SlotBuffer::allocate(layout, spec.slots, device.buffer_type())?;
            buffers.push((spec.device, buffer));
        }
        let stream = (devices.iter().enumerate())
            .find(|(_, (placed, _))| placed.stream > 0)
            .map(|(index, &(placed, device))| Stream::new(&weights, index, device, placed.stream))
            .transpose()?;
        let sizes = buffers.iter().map(|(_, buffer)| buffer.bytes());
        let expert_bytes = allocation.expert_bytes(&weights, devices.len(), sizes);

        let uploads = allocation.hot_buffers > 0 || stream.is_some();
        // SAFETY: the pin thread ends before the executor lets go of the model.
        let mut pins = unsafe { new_pins(&weights, &options, uploads) }?;
        let live = options.pin_inbox.live;
        pins.queue_huge_pages(&weights::dense_on_host(model));
        pins.set_lease(live.lease, live.register)?;

        // In the file's order, which a disk reads fastest.
        let residency = allocation.residency;
        let slots_of = |expert| {
            residency
                .cache
                .find(expert)
                .into_iter()
                .chain(residency.cold[expert])
        };
        let copies: Vec<_> = (0..weights.count())
            .flat_map(|expert| slots_of(expert).map(move |slot| (expert, slot)))
            .collect();
        for (done, &(expert, (buffer, slot))) in copies.iter().enumerate() {
            // Nothing is registered yet, so no copy can cross a registration's edge.
            for (bytes, tensor) in weights.bytes(expert).zip(&buffers[buffer].1.tensors) {
                tensor.write(slot * bytes.len(), bytes);
            }
            progress(done as f32 / copies.len() as f32);
        }
        set_pin_order(&mut pins, &weights, &heat, &residency.on_device());

        let control = options.pin_inbox.control.clone();
        let (send_uploaded, uploaded) = mpsc::channel();
        let mut thread = PinThread {
            pins,
            inbox: options.pin_inbox,
            weights: weights.clone(),
            slot_tensors: buffers.iter().map(|(_, it)| it.tensors.clone()).collect(),
            uploaded: send_uploaded,
            heat_file,
            published: None,
        };
        thread.publish();
        shared.state().dispatcher = Some(Dispatcher {
            traffic: vec![Traffic::default(); weights.layers.len()],
            weights,
            _one_thread: shared.backend(cpu)?,
            host,
            queues,
            buffers,
            stream,
            kernels,
            residency,
            heat,
            pins: control.clone(),
            step_kind: StepKind::default(),
            counts: CacheCounts::default(),
            trace: None,
            workspace: Default::default(),
        });
        let builder = std::thread::Builder::new().name("pins".into());
        let thread = builder.spawn(|| thread.run());
        Ok(Self {
            adapters,
            pins: control,
            pin_thread: Some(thread.expect("the system has room for a thread")),
            uploaded,
            expert_bytes,
            heat_sent: (Instant::now(), 0),
            _model: model.clone(),
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Dispatcher) -> T) -> T {
        let mut state = self.adapters.0.state();
        work(state.dispatcher.as_mut().expect("it lives until the drop"))
    }

    /// Runs a step of one of the model's contexts. Then puts finished uploads into use, and starts
    /// new ones.
    pub fn step(
        &mut self,
        kind: StepKind,
        run: impl FnOnce() -> berth_ggml::Result<()>,
    ) -> Result<()> {
        self.pins.set_busy(true);
        let uses_before = self.with(|dispatcher| {
            dispatcher.step_kind = kind;
            dispatcher.counts.uses
        });
        // The engine hears of a fault here only as a failed step.
        run().map_err(|error| self.adapters.0.state().error.take().unwrap_or(error.into()))?;

        self.with(|dispatcher| {
            let (cache, counts) = (&mut dispatcher.residency.cache, &mut dispatcher.counts);
            for (upload, is_whole) in self.uploaded.try_iter() {
                cache.finish(upload, is_whole);
                counts.uploads += u64::from(is_whole);
            }
            if !self.pins.is_frozen() && self.has_cache() {
                for upload in cache.replace(&dispatcher.heat.scores(), counts.uses - uses_before) {
                    self.pins.send(Message::Upload(upload));
                }
            }
        });
        if self.heat_sent.0.elapsed() >= SEND_HEAT_EVERY {
            self.send_heat();
        }
        Ok(())
    }

    /// No step is due. The pins and the saved heat catch up at once, and at full speed.
    pub fn idle(&mut self) {
        self.pins.set_busy(false);
        self.send_heat();
    }

    fn send_heat(&mut self) {
        let uses = self.counts().uses;
        if std::mem::replace(&mut self.heat_sent.1, uses) != uses && !self.pins.is_frozen() {
            self.heat_sent.0 = Instant::now();
            let message = self.with(|it| Message::Heat(it.heat.clone(), it.residency.on_device()));
            self.pins.send(message);
        }
    }

    pub fn expert_bytes(&self) -> &ExpertBytes {
        &self.expert_bytes
    }

    pub fn has_cache(&self) -> bool {
        self.expert_bytes.hot.iter().any(|&bytes| bytes > 0)
    }

    pub fn counts(&self) -> CacheCounts {
        self.with(|dispatcher| dispatcher.counts)
    }

    pub fn set_streaming(&self, mode: Streaming) {
        self.with(|it| it.stream.as_mut().map(|stream| stream.costs.mode = mode));
    }

    /// For each layer that the executor owns, since the last call.
    pub fn take_traffic(&self) -> Vec<Traffic> {
        self.with(|dispatcher| dispatcher.traffic.iter_mut().map(std::mem::take).collect())
    }

    /// Each subgraph's layer and its tokens' experts, since the last call. The first call starts
    /// the recording, which is for comparing cache policies.
    pub fn take_trace(&self) -> Vec<(usize, Vec<usize>)> {
        self.with(|dispatcher| dispatcher.trace.replace(Vec::new()).unwrap_or_default())
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.send_heat();
        // The thread still writes to the slot buffers.
        self.pins.send(Message::Stop);
        let _ = self.pin_thread.take().map(JoinHandle::join);
        *self.adapters.0.state() = Default::default();
    }
}

/// # Safety
/// The weights' model outlives the result.
unsafe fn new_pins(
    weights: &ExpertWeights,
    options: &ExecutorOptions,
    uploads: bool,
) -> Result<Pins> {
    let largest = weights.layouts.iter().map(ExpertLayout::expert_bytes).max();
    let per_token = largest.unwrap_or(0) as u64 * u64::from(options.experts_used);
    let readers: Vec<u32> = (options.devices.iter())
        .filter(|(placed, _)| placed.hot_cache + placed.stream > 0)
        .filter_map(|(_, device)| device.cuda_ordinal())
        .collect();
    let cuda = (!readers.is_empty()).then(|| CudaRegistry::new(&readers));
    let tensors = weights.layers.iter().flat_map(|layer| &layer.tensors);
    let setup = PinSetup {
        experts: tensors.copied().map(Tensor::addresses).collect(),
        backing: options.backing,
        engine: options.engine_pins,
        uploads: uploads.then_some(per_token),
        cuda: cuda.transpose()?,
    };
    // SAFETY: the caller's promise. The engine never writes to weights that it has loaded.
    Ok(unsafe { Pins::new(setup) })
}

/// What an executor would hold, for a model that may itself be a dry run. Allocates nothing.
pub fn dry_run(adapters: Adapters, model: &Model, devices: &[PlacedDevice]) -> Result<ExpertBytes> {
    let weights = ExpertWeights::find(model, adapters.weights_type())?;
    let heat = Heat::new(weights.layers.len(), weights.experts);
    let allocation = Allocation::new(&weights, devices, |it| adapters.0.dense_device(it), &heat)?;
    let size = |it: &SlotBufferSpec| (it.slots * weights.layouts[it.layout].expert_bytes()) as u64;
    Ok(allocation.expert_bytes(&weights, devices.len(), allocation.buffers.iter().map(size)))
}
