//! Sets the executor up for a loaded model, and tends its cache between steps.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use berth_ggml::{Backend, Device, Model};
use berth_kernels::Kernels;
use berth_pin::{Backing, Lease, PinSetup, Pins, Registrar};

use crate::adapter::{Adapters, Link};
use crate::bank::Bank;
use crate::dispatch::{Buffers, Dispatcher};
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::layout::{Blueprint, Held, Layout, Site};
use crate::mover::{Handle, Mover, Snapshot, Task};
use crate::station::{Station, Traffic};
use crate::stream::{Stream, Streaming};
use crate::tensor::Tensor;
use crate::weights::{self, Weights};
use crate::{Error, Result};

/// How often the pins and the saved heat catch up while a model is busy.
const FOLLOW_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Options {
    pub sites: Vec<Site>,
    pub threads: u32,

    pub host_scratch: u64,
    /// How many experts a token uses in each layer.
    pub experts_used: u32,
    pub backing: Backing,
    /// What the engine has page-locked by itself.
    pub engine_pins: u64,
    /// Present when a CUDA device reads the experts.
    pub cuda: Option<Registrar>,
    pub lease: Lease,
    pub frozen: bool,
    pub streaming: Streaming,
    pub heat_file: Option<PathBuf>,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub uses: u64,
    /// Uses that a hot pool served.
    pub hits: u64,
    /// Experts that moved into a hot pool, its first filling aside.
    pub uploads: u64,
    /// Experts that a prefill passed through a device.
    pub streamed: u64,
}

/// While it lives, the model's contexts can run steps.
pub struct Executor<'m> {
    link: Rc<Link>,
    mover: Option<Mover>,
    handle: Handle,
    held: Held,
    uses_tended: u64,
    uses_followed: u64,
    followed_at: Instant,
    model: PhantomData<&'m Model>,
}

impl<'m> Executor<'m> {
    /// Fills the devices. The experts are then pinned in the background, as far as the lease allows.
    /// `progress` gets the share done, from 0 to 1.
    pub fn start(
        adapters: &Adapters,
        model: &'m Model,
        options: Options,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self> {
        let (link, sites) = (adapters.0.clone(), &options.sites);
        let weights = Weights::find(model, link.weights_type)?;
        let numbers: Vec<u32> = weights.layers.iter().map(|layer| layer.number).collect();
        let (file, heat) = match options.heat_file.as_ref().filter(|_| !numbers.is_empty()) {
            Some(path) => {
                let (file, heat) = HeatFile::open(path, numbers, weights.experts);
                (Some(file), heat)
            }
            None => (None, Heat::new(numbers.len(), weights.experts)),
        };
        let mut layout = Layout::new(&weights, sites, &link, &heat)?;

        let station = |site: &Site| {
            Station::new(
                &site.name,
                site.device,
                link.queue(site.device)?,
                site.scratch,
            )
        };
        let stations = sites.iter().map(station).collect::<Result<_>>()?;
        let cpu = Device::cpu()?;
        let host = Station::new(
            "host",
            cpu,
            Rc::new(Backend::new(cpu, options.threads)?),
            options.host_scratch,
        )?;
        let kernels = link
            .instructions
            .map(|set| Kernels::new(set, options.threads as usize));
        let allocate = |bank: &Blueprint| {
            Ok((
                bank.site,
                Bank::allocate(
                    &weights.classes[bank.class],
                    bank.slots,
                    sites[bank.site].device.buffer_type(),
                )?,
            ))
        };
        let banks: Vec<(usize, Bank)> = layout.banks.iter().map(allocate).collect::<Result<_>>()?;
        let stream = (sites.iter().enumerate().find(|(_, site)| site.stream > 0))
            .map(|(index, site)| {
                Stream::new(&weights, index, site.device, site.stream, options.streaming)
            })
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
        let tensors = weights.layers.iter().flat_map(|layer| &layer.tensors);
        // SAFETY: the weights are the model's, and dropping the mover drops the pins.
        let mut pins = unsafe {
            Pins::new(PinSetup {
                experts: tensors.copied().map(Tensor::addresses).collect(),
                backing: options.backing,
                engine: options.engine_pins,
                uploads: uploads.then_some(largest_expert * u64::from(options.experts_used)),
                cuda: options.cuda,
            })
        };
        pins.want_huge_pages(&weights::dense_on_host(model));
        pins.set_lease(options.lease)?;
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
        let handle = Handle::new(pins, options.frozen);
        let pools = banks.iter().map(|(_, bank)| bank.tensors.clone()).collect();
        let mover = Mover::start(weights.clone(), pools, handle.clone(), file);
        link.dispatcher.replace(Some(Dispatcher {
            traffic: vec![Traffic::default(); weights.layers.len()],
            weights,
            host,
            stations,
            banks,
            stream,
            kernels,
            cache: layout.cache,
            cold,
            heat,
            handle: handle.clone(),
            counts: Counts::default(),
            trace: None,
            buffers: Buffers::default(),
        }));
        Ok(Self {
            link,
            mover: Some(mover),
            handle,
            held,
            uses_tended: 0,
            uses_followed: 0,
            followed_at: Instant::now(),
            model: PhantomData,
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Dispatcher, &Mover) -> T) -> T {
        let mut dispatcher = self.link.dispatcher.borrow_mut();
        let (dispatcher, mover) = dispatcher
            .as_mut()
            .zip(self.mover.as_ref())
            .expect("both live until the drop");
        work(dispatcher, mover)
    }

    /// Puts finished uploads into use and starts new ones. Call it between steps.
    pub fn tend(&mut self) {
        let uses = self.counts().uses;
        let new_uses = uses - std::mem::replace(&mut self.uses_tended, uses);
        let adapts = !self.handle.is_frozen() && self.has_cache();
        self.with(|dispatcher, mover| {
            for (upload, whole) in mover.uploaded.try_iter() {
                dispatcher.cache.finish(upload, whole);
                dispatcher.counts.uploads += u64::from(whole);
            }
            if adapts {
                let uploads = dispatcher
                    .cache
                    .replace(&dispatcher.heat.scores(), new_uses);
                uploads
                    .into_iter()
                    .for_each(|upload| mover.send(Task::Upload(upload)));
            }
        });
        if self.followed_at.elapsed() >= FOLLOW_EVERY {
            self.follow();
        }
    }

    /// Lets the pins and the saved heat catch up at once, as when the model falls idle.
    pub fn follow(&mut self) {
        let uses = self.counts().uses;
        if std::mem::replace(&mut self.uses_followed, uses) == uses || self.handle.is_frozen() {
            return;
        }
        self.followed_at = Instant::now();
        self.with(|dispatcher, mover| {
            let held = |expert| {
                dispatcher
                    .cache
                    .find(expert)
                    .or(dispatcher.cold[expert])
                    .is_some()
            };
            let on_device = (0..dispatcher.weights.count()).map(held).collect();
            mover.send(Task::Follow(Snapshot {
                heat: dispatcher.heat.clone(),
                on_device,
            }));
        });
    }

    /// Why the last step failed, if it failed here.
    pub fn take_error(&self) -> Option<Error> {
        self.link.error.take()
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn held(&self) -> &Held {
        &self.held
    }

    pub fn has_cache(&self) -> bool {
        self.held.hot.iter().any(|&bytes| bytes > 0)
    }

    pub fn counts(&self) -> Counts {
        self.with(|dispatcher, _| dispatcher.counts)
    }

    /// For each layer that the executor owns, since the last call.
    pub fn take_traffic(&self) -> Vec<Traffic> {
        self.with(|dispatcher, _| dispatcher.traffic.iter_mut().map(std::mem::take).collect())
    }

    /// Each region's layer and its tokens' experts, since the last call. The first call starts
    /// the recording, which is for comparing cache policies.
    pub fn take_trace(&self) -> Vec<(usize, Vec<usize>)> {
        self.with(|dispatcher, _| dispatcher.trace.replace(Vec::new()).unwrap_or_default())
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.follow();
        }
        // The mover still writes to the banks.
        self.mover = None;
        self.link.dispatcher.take();
    }
}
