//! Sets the executor up for a loaded model, and tends its cache between steps.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_api::CacheCounts;
use berth_ggml::{Backend, Device, Model, Tensor};
use berth_kernels::Kernels;
use berth_pin::{Backing, PinSetup, Pins, Registrar};
use berth_scheduler::StepKind;

use crate::Result;
use crate::adapter::Adapters;
use crate::bank::Bank;
use crate::cache::Move;
use crate::dispatch::{Buffers, Dispatcher};
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::layout::{Blueprint, Held, Layout, Site};
use crate::pin_thread::{self, Message, PinControl, PinInbox, PinThread, Snapshot};
use crate::station::{Station, Traffic};
use crate::stream::{Stream, Streaming};
use crate::weights::{self, Weights};

/// How often the pins and the saved heat catch up while a model is busy.
const FOLLOW_EVERY: Duration = Duration::from_secs(2);

pub struct Options<'p> {
    /// Every device that runs dense layers has to be among them.
    pub sites: Vec<Site<'p>>,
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
    uploaded: Receiver<(Move, bool)>,
    held: Held,
    uses_followed: u64,
    followed_at: Instant,
    /// The pins and the dispatcher point into its weights.
    _model: Arc<Model>,
}

impl Executor {
    /// Fills the devices. The experts are then pinned in the background, as far as the lease allows.
    /// `progress` gets the share done, from 0 to 1.
    pub fn start(
        adapters: Adapters,
        model: &Arc<Model>,
        options: Options,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self> {
        let (shared, sites) = (adapters.0, &options.sites);
        let weights = Weights::find(model, shared.weights_type)?;
        let numbers: Vec<u32> = weights.layers.iter().map(|layer| layer.number).collect();
        let (file, heat) = match options.heat_file.as_ref().filter(|_| !numbers.is_empty()) {
            Some(path) => {
                let (file, heat) = HeatFile::open(path, numbers, weights.experts);
                (Some(file), heat)
            }
            None => (None, Heat::new(numbers.len(), weights.experts)),
        };
        let mut layout = Layout::new(&weights, sites, adapters, &heat)?;

        let station = |&(share, device): &Site| {
            Station::new(&share.name, device, shared.queue(device)?, share.scratch)
        };
        let stations = sites.iter().map(station).collect::<Result<_>>()?;
        let cpu = Device::cpu()?;
        let host = Station::new(
            "host",
            cpu,
            Arc::new(Backend::new(cpu, options.threads)?),
            options.host_scratch,
        )?;
        let kernels = shared
            .instructions
            .map(|set| Kernels::new(set, options.threads as usize));
        let allocate = |bank: &Blueprint| {
            Ok((
                bank.site,
                Bank::allocate(
                    &weights.classes[bank.class],
                    bank.slots,
                    sites[bank.site].1.buffer_type(),
                )?,
            ))
        };
        let banks: Vec<(usize, Bank)> = layout.banks.iter().map(allocate).collect::<Result<_>>()?;
        let stream = (sites.iter().enumerate().find(|(_, site)| site.0.stream > 0))
            .map(|(index, &(share, device))| Stream::new(&weights, index, device, share.stream))
            .transpose()?;

        let mut cold = vec![None; weights.count()];
        let mut loads: Vec<(usize, usize, usize)> = layout
            .fill
            .iter()
            .map(|upload| (upload.expert, upload.pool, upload.slot))
            .collect();
        for (bank, blueprint) in layout.banks.iter().enumerate() {
            for (slot, &expert) in blueprint.experts.iter().enumerate() {
                cold[expert] = Some((bank, slot));
                loads.push((expert, bank, slot));
            }
        }
        // In the file's order, which a disk reads fastest.
        loads.sort_unstable();

        let largest_expert = weights
            .classes
            .iter()
            .map(|class| class.expert_bytes() as u64)
            .max()
            .unwrap_or(0);
        let uploads = !layout.fill.is_empty() || stream.is_some();
        let reading = sites
            .iter()
            .filter(|site| site.0.hot_cache + site.0.stream > 0);
        let readers = Vec::from_iter(reading.filter_map(|site| site.1.cuda_ordinal()));
        let tensors = weights.layers.iter().flat_map(|layer| &layer.tensors);
        // SAFETY: the weights are the model's, and the pin thread ends before the executor lets go of that.
        let mut pins = unsafe {
            Pins::new(PinSetup {
                experts: tensors.copied().map(Tensor::addresses).collect(),
                backing: options.backing,
                engine: options.engine_pins,
                uploads: uploads.then_some(largest_expert * u64::from(options.experts_used)),
                cuda: (!readers.is_empty())
                    .then(|| Registrar::new(&readers))
                    .transpose()?,
            })
        };
        pins.want_huge_pages(&weights::dense_on_host(model));
        pins.set_lease(pin_thread::lease(options.pin_inbox.live))?;
        for (done, &(expert, bank, slot)) in loads.iter().enumerate() {
            // Nothing is registered yet, so no copy can cross a registration's edge.
            for (bytes, tensor) in weights.bytes(expert).zip(&banks[bank].1.tensors) {
                tensor.write(slot * bytes.len(), bytes);
            }
            progress(done as f32 / loads.len() as f32);
        }
        Snapshot {
            heat: heat.clone(),
            on_device: layout.on_device(&weights),
        }
        .aim(&mut pins, &weights);

        let held = layout.held(&weights, sites.len(), |index| banks[index].1.bytes());
        layout
            .fill
            .iter()
            .for_each(|&upload| layout.cache.finish(upload, true));
        let (control, (send_uploaded, uploaded)) =
            (options.pin_inbox.control.clone(), mpsc::channel());
        let mut thread = PinThread {
            pins,
            inbox: options.pin_inbox,
            weights: weights.clone(),
            banks: banks.iter().map(|(_, bank)| bank.tensors.clone()).collect(),
            uploaded: send_uploaded,
            heat_file: file,
            published: None,
        };
        thread.publish();
        shared.state().dispatcher = Some(Dispatcher {
            traffic: vec![Traffic::default(); weights.layers.len()],
            weights,
            _one_thread: shared.queue(cpu)?,
            host,
            stations,
            banks,
            stream,
            kernels,
            cache: layout.cache,
            cold,
            heat,
            pins: control.clone(),
            step_kind: StepKind::default(),
            counts: CacheCounts::default(),
            trace: None,
            buffers: Buffers::default(),
        });
        let thread = std::thread::Builder::new()
            .name("pins".into())
            .spawn(|| thread.run());
        Ok(Self {
            adapters,
            pins: control,
            pin_thread: Some(thread.expect("the system has room for a thread")),
            uploaded,
            held,
            uses_followed: 0,
            followed_at: Instant::now(),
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

        let adapts = !self.pins.is_frozen() && self.has_cache();
        self.with(
            |Dispatcher {
                 cache,
                 counts,
                 heat,
                 ..
             }| {
                for (upload, whole) in self.uploaded.try_iter() {
                    cache.finish(upload, whole);
                    counts.uploads += u64::from(whole);
                }
                if adapts {
                    for upload in cache.replace(&heat.scores(), counts.uses - uses_before) {
                        self.pins.send(Message::Upload(upload));
                    }
                }
            },
        );
        if self.followed_at.elapsed() >= FOLLOW_EVERY {
            self.follow();
        }
        Ok(())
    }

    /// No step is due. The pins and the saved heat catch up at once, and at full speed.
    pub fn rest(&mut self) {
        self.pins.set_busy(false);
        self.follow();
    }

    fn follow(&mut self) {
        let uses = self.counts().uses;
        if std::mem::replace(&mut self.uses_followed, uses) == uses || self.pins.is_frozen() {
            return;
        }
        self.followed_at = Instant::now();
        self.pins.send(Message::Follow(self.with(|dispatcher| {
            let place = |expert| dispatcher.cache.find(expert).or(dispatcher.cold[expert]);
            let places = (0..dispatcher.weights.count()).map(place);
            Snapshot {
                heat: dispatcher.heat.clone(),
                on_device: places.map(|place| place.is_some()).collect(),
            }
        })));
    }

    pub fn held(&self) -> &Held {
        &self.held
    }

    pub fn has_cache(&self) -> bool {
        self.held.hot.iter().any(|&bytes| bytes > 0)
    }

    pub fn counts(&self) -> CacheCounts {
        self.with(|dispatcher| dispatcher.counts)
    }

    pub fn set_streaming(&self, mode: Streaming) {
        self.with(|dispatcher| {
            dispatcher
                .stream
                .iter_mut()
                .for_each(|it| it.costs.mode = mode)
        });
    }

    /// For each layer that the executor owns, since the last call.
    pub fn take_traffic(&self) -> Vec<Traffic> {
        self.with(|dispatcher| dispatcher.traffic.iter_mut().map(std::mem::take).collect())
    }

    /// Each region's layer and its tokens' experts, since the last call. The first call starts
    /// the recording, which is for comparing cache policies.
    pub fn take_trace(&self) -> Vec<(usize, Vec<usize>)> {
        self.with(|dispatcher| dispatcher.trace.replace(Vec::new()).unwrap_or_default())
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.follow();
        // The thread still writes to the banks.
        self.pins.send(Message::Stop);
        let _ = self.pin_thread.take().map(JoinHandle::join);
        *self.adapters.0.state() = Default::default();
    }
}
