//! Sets the executor up for a loaded model, and updates its cache between steps.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_api::CacheCounts;
use berth_ggml::{Backend, Device, Model, Tensor};
use berth_kernels::Kernels;
use berth_pin::{Backing, CudaRegistry, PinSetup, Pins};
use berth_plan::MAX_SCRATCH;
use berth_scheduler::StepKind;

use crate::adapter::Adapters;
use crate::allocation::{Allocation, ExpertBytes, PlacedDevice, SlotBufferSpec};
use crate::cache::Upload;
use crate::costs::Streaming;
use crate::device_queue::DeviceQueue;
use crate::devices::{Devices, Station};
use crate::dispatch::Dispatcher;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::host_share::Host;
use crate::partition::Uses;
use crate::pin_thread::{Message, PinControl, PinInbox, PinThread, set_pin_order};
use crate::slot_buffer::SlotBuffer;
use crate::slot_table::SlotTable;
use crate::traffic::Traffic;
use crate::weights::{self, ExpertLayout, ExpertWeights};
use crate::{Error, Result, self_check};

/// How often the saved heat catches up while a model is busy.
const SEND_HEAT_EVERY: Duration = Duration::from_secs(2);

pub struct ExecutorOptions<'p> {
    /// Every device that runs dense layers has to be among them.
    pub devices: Vec<PlacedDevice<'p>>,
    pub threads: u32,
    pub host_scratch: u64,
    /// How many experts a token uses in each layer.
    pub experts_used: u32,
    pub backing: Backing,
    /// What the engine and the mailboxes page-lock by themselves.
    pub engine_pins: u64,
    pub pinnable_experts: Option<u64>,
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
    /// Fills the devices and checks their results. The experts are then pinned in the background, as
    /// far as the lease allows. The model has to have a context. `progress` gets the fraction done, from 0 to 1.
    pub fn start(
        adapters: Adapters,
        model: &Arc<Model>,
        options: ExecutorOptions,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self> {
        let (shared, devices) = (adapters.0, &options.devices);
        // A second would free the slots that the first one's pin thread writes to.
        assert!(shared.state().dispatcher.is_none(), "one executor a model");
        let weights = adapters.weights().clone();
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

        let station = |&(placed, device): &PlacedDevice| match placed
            .serves_executor()
            .then(|| adapters.refusal(device))
            .flatten()
        {
            Some(operation) => Err(Error::Unsupported {
                device: placed.name.clone(),
                operation,
            }),
            None => Station::new(placed, device, shared.backend(device)?, &weights),
        };
        let stations: Vec<Station> = devices.iter().map(station).collect::<Result<_>>()?;
        let cpu = Device::cpu()?;
        let on_host = |threads, scratch| {
            DeviceQueue::new("host", cpu, Backend::new(cpu, threads)?.into(), scratch, 0)
        };
        let (queue, one_thread) = (
            on_host(options.threads, options.host_scratch.min(MAX_SCRATCH))?,
            on_host(1, 0)?,
        );
        let kernels = (shared.instructions).map(|set| Kernels::new(set, options.threads as usize));
        let mut buffers = Vec::new();
        for spec in &allocation.buffers {
            let (layout, (_, device)) = (&weights.layouts[spec.layout], devices[spec.device]);
            let buffer = SlotBuffer::allocate(layout, spec.slots, device.buffer_type())?;
            buffers.push((spec.device, buffer));
        }
        let sizes = buffers.iter().map(|(_, buffer)| buffer.bytes());
        let expert_bytes = allocation.expert_bytes(&weights, devices.len(), sizes);

        let uploads = allocation.hot_buffers > 0 || stations.iter().any(|it| it.stream.is_some());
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

        let pins = Arc::new(Mutex::new(pins));
        let slot_tensors = buffers.iter().map(|(_, it)| it.tensors.clone()).collect();
        let helper = rayon_core::ThreadPoolBuilder::new().thread_name(|_| "devices".into());
        let mut dispatcher = Dispatcher {
            traffic: vec![Traffic::default(); weights.layers.len()],
            weights: weights.clone(),
            host: Host { queue, kernels },
            one_thread,
            devices: Devices {
                stations,
                buffers,
                pins: pins.clone(),
            },
            helper: helper
                .num_threads(1)
                .build()
                .expect("the system has room for a thread"),
            residency,
            uses: Uses {
                heat,
                counts: CacheCounts::default(),
                trace: None,
                is_frozen: false,
            },
            streaming: Streaming::default(),
            reads_prompt: false,
            copies: Default::default(),
        };
        self_check::run(&mut dispatcher, &shared.programs())?;
        shared.state().dispatcher = Some(dispatcher);

        let control = options.pin_inbox.control.clone();
        let (send_uploaded, uploaded) = mpsc::channel();
        let mut thread = PinThread {
            pins,
            inbox: options.pin_inbox,
            weights,
            slot_tensors,
            uploaded: send_uploaded,
            heat_file,
            published: None,
        };
        thread.publish();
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
            dispatcher.reads_prompt = kind == StepKind::Prefill;
            dispatcher.uses.is_frozen = self.pins.is_frozen();
            dispatcher.uses.counts.uses
        });
        // The engine hears of a fault here only as a failed step.
        run().map_err(|error| self.adapters.0.state().error.take().unwrap_or(error.into()))?;

        self.with(|dispatcher| {
            dispatcher.devices.queues().for_each(DeviceQueue::settle);
            let (cache, Uses { counts, heat, .. }) =
                (&mut dispatcher.residency.cache, &mut dispatcher.uses);
            let mut has_changed = false;
            for (upload, is_whole) in self.uploaded.try_iter() {
                cache.finish(upload, is_whole);
                counts.uploads += u64::from(is_whole);
                has_changed = true;
            }
            if !self.pins.is_frozen() && self.has_cache() {
                for upload in cache.replace(&heat.scores(), counts.uses - uses_before) {
                    self.pins.send(Message::Upload(upload));
                    has_changed = true;
                }
            }
            let stations = dispatcher
                .devices
                .stations
                .iter_mut()
                .filter(|_| has_changed);
            stations
                .filter_map(|it| it.table.as_mut())
                .for_each(SlotTable::outdate);
        });
        if self.heat_sent.0.elapsed() >= SEND_HEAT_EVERY {
            self.send_heat();
        }
        Ok(())
    }

    /// No step is due. The pins and the saved heat catch up.
    pub fn idle(&mut self) {
        self.pins.set_busy(false);
        self.send_heat();
    }

    fn send_heat(&mut self) {
        let uses = self.counts().uses;
        if std::mem::replace(&mut self.heat_sent.1, uses) != uses && !self.pins.is_frozen() {
            self.heat_sent.0 = Instant::now();
            let message =
                self.with(|it| Message::Heat(it.uses.heat.clone(), it.residency.on_device()));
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
        self.with(|dispatcher| dispatcher.uses.counts)
    }

    pub fn set_streaming(&self, mode: Streaming) {
        self.with(|it| it.streaming = mode);
    }

    /// For each layer that the executor owns, since the last call.
    pub fn take_traffic(&self) -> Vec<Traffic> {
        self.with(|dispatcher| dispatcher.traffic.iter_mut().map(std::mem::take).collect())
    }

    /// Each subgraph's layer and its tokens' experts, since the last call. The first call starts
    /// the recording, which is for comparing cache policies.
    pub fn take_trace(&self) -> Vec<(usize, Vec<usize>)> {
        self.with(|dispatcher| {
            dispatcher
                .uses
                .trace
                .replace(Vec::new())
                .unwrap_or_default()
        })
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
        most_experts: options.pinnable_experts,
        uploads: uploads.then_some(per_token),
        cuda: cuda.transpose()?,
    };
    // SAFETY: the caller's promise. The engine never writes to weights that it has loaded.
    Ok(unsafe { Pins::new(setup) })
}

/// What an executor would hold, for a model that may itself be a dry run. Allocates nothing.
pub fn dry_run(adapters: Adapters, devices: &[PlacedDevice]) -> Result<ExpertBytes> {
    let weights = adapters.weights();
    let heat = Heat::new(weights.layers.len(), weights.experts);
    let allocation = Allocation::new(weights, devices, |it| adapters.0.dense_device(it), &heat)?;
    let size = |it: &SlotBufferSpec| (it.slots * weights.layouts[it.layout].expert_bytes()) as u64;
    Ok(allocation.expert_bytes(weights, devices.len(), allocation.buffers.iter().map(size)))
}
