//! Carries a placement out, for real or as a dry run.

pub(crate) mod pattern;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeSet;
use std::path::Path;

use berth_experts::{
    Adapters, Executor, Held, Site, Streaming, expert_layer, expert_pattern, mapped_type,
};
use berth_ggml::{
    BlankVocabulary, CacheType, Context, ContextOptions, Device, LoadMode, Model, ModelOptions,
    StandIn,
};
use berth_pin::{Backing, Lease, Registrar};
use berth_plan::{ContextShape, DeviceAddress, DevicePlacement, KvType, Placement, Usage};
use berth_store::ModelFiles;

use crate::Error;
use crate::protocol::{HostKernels, Tuning};

impl Tuning {
    pub(crate) fn pins(self) -> Lease {
        Lease {
            bytes: self.lease,
            register: self.register,
        }
    }
}

/// A model's weights in their places.
pub struct Placed {
    pub model: Model,
    pub files: ModelFiles,
    placement: Placement,
    mode: LoadMode,
    /// In the order of the placement's.
    devices: Vec<Device>,
    adapters: Adapters,
    /// The executor's accelerator serves some layer on the host.
    accelerated: bool,
}

/// How the executor of a [`Placed`] model runs.
#[derive(Clone, Copy, Debug)]
pub struct Running<'p> {
    pub threads: u32,

    pub tuning: Tuning,
    pub streaming: Streaming,
    /// Without one, heat is not kept.
    pub heat_dir: Option<&'p Path>,
}

pub(crate) fn open_device(label: &str, address: &DeviceAddress) -> Result<Device, Error> {
    match address {
        DeviceAddress::Remote(endpoint) => Ok(Device::remote(endpoint)?),
        DeviceAddress::StandIn => Ok(StandIn::new(label).device()),
        DeviceAddress::Local { name, pci } => (Device::local().into_iter())
            .find(|device| {
                device.name() == *name && (pci.is_none() || device.pci_address() == *pci)
            })
            .ok_or_else(|| Error::NoDevice(label.to_owned())),
    }
}

/// For a dry run on the host. It leaves the tokenizer to [`Model::check_tokenizer`], unless the
/// header lacks its tokens, of which the engine then says what is wrong.
pub(crate) fn dry_run_options(files: &ModelFiles) -> ModelOptions {
    let known = files.metadata().architecture().zip(files.vocabulary());
    ModelOptions {
        mode: LoadMode::DryRun,
        blank_vocabulary: known.map(|(architecture, tokens)| BlankVocabulary {
            architecture: architecture.to_owned(),
            tokens: tokens as u32,
        }),
        ..ModelOptions::default()
    }
}

/// What the placement would take, on the real devices.
pub fn check(path: &Path, placement: &Placement) -> Result<Usage, Error> {
    let placed = Placed::load(
        path,
        placement,
        LoadMode::DryRun,
        HostKernels::Ggml,
        &mut |_| {},
    )?;
    let held = berth_experts::dry_run(&placed.adapters, &placed.model, &placed.sites())?;
    Ok(placed.usage(&placed.context(1)?, &held))
}

impl Placed {
    pub fn load(
        path: &Path,
        placement: &Placement,
        mode: LoadMode,
        kernels: HostKernels,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self, Error> {
        let files = ModelFiles::open(path)?;
        let devices = (placement.devices.iter())
            .map(|share| open_device(&share.name, &share.address))
            .collect::<Result<Vec<_>, _>>()?;

        let mut options = match mode {
            LoadMode::DryRun => dry_run_options(&files),
            LoadMode::Map | LoadMode::Copy => ModelOptions {
                mode,
                ..ModelOptions::default()
            },
        };
        let mut executor_layers: BTreeSet<u32> = files
            .tensors()
            .iter()
            .filter_map(|tensor| expert_layer(&tensor.name))
            .collect();
        for (share, &device) in placement.devices.iter().zip(&devices) {
            if !share.expert_layers.is_empty() {
                options
                    .overrides
                    .push((expert_pattern(&share.expert_layers), device.buffer_type()));
                executor_layers.retain(|layer| !share.expert_layers.contains(layer));
            }
            if !share.tensors.is_empty() {
                let tensors = pattern::of_names(&share.tensors);
                options.overrides.push((tensors, device.buffer_type()));
            }
            if share.is_scheduled() {
                options.devices.push((device, share.dense_layers));
            }
        }
        if let Some(repacking) = &placement.repacking {
            options.repack = true;
            executor_layers.retain(|layer| !repacking.expert_layers.contains(layer));
            if !repacking.spared.is_empty() {
                let spared = pattern::of_names(&repacking.spared);
                options.overrides.push((spared, mapped_type()));
            }
        }
        let layers = placement.host_layers
            + placement
                .devices
                .iter()
                .map(|share| share.dense_layers)
                .sum::<u32>();
        let real_devices = options.devices.len();
        let adapters = Adapters::install(
            &mut options,
            &Vec::from_iter(executor_layers),
            layers,
            kernels,
            (placement.devices.iter()).any(DevicePlacement::takes_host_products),
        );
        let model = Model::load(files.path(), &options, progress)?;
        Ok(Self {
            model,
            files,
            placement: placement.clone(),
            mode,
            devices,
            adapters,
            accelerated: options.devices.len() > real_devices,
        })
    }

    pub fn context(&self, threads: u32) -> Result<Context<'_>, Error> {
        let options = context_options(self.placement.shape, threads);
        Ok(Context::new(&self.model, &options)?)
    }

    fn sites(&self) -> Vec<Site> {
        (self.placement.devices.iter().zip(&self.devices))
            .map(|(share, &device)| Site {
                name: share.name.clone(),
                device,
                hot: share.hot_cache,
                cold: share
                    .cold
                    .iter()
                    .map(|run| (run.layer, run.experts.clone()))
                    .collect(),
                scratch: share.scratch,
                stream: share.stream,
            })
            .collect()
    }

    /// The context may run steps for as long as the result lives.
    pub fn executor(
        &self,
        context: &Context,
        running: Running,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Executor<'_>, Error> {
        let sites = self.sites();
        let cuda_ordinal = |site: &Site| site.device.name().strip_prefix("CUDA")?.parse().ok();
        let readers: Vec<u32> = sites
            .iter()
            .filter(|site| site.hot + site.stream > 0)
            .filter_map(cuda_ordinal)
            .collect();
        let heat_file = |folder: &Path| {
            self.files
                .content_key()
                .map(|key| folder.join(key + ".json"))
        };
        let options = berth_experts::Options {
            sites,
            threads: running.threads,

            host_scratch: self.placement.host_scratch,
            experts_used: crate::survey::most(&self.files, "expert_used_count"),
            backing: if self.mode == LoadMode::Map {
                Backing::File
            } else {
                Backing::Anonymous
            },
            engine_pins: usage::engine_pins(self, context),
            cuda: (!readers.is_empty())
                .then(|| Registrar::new(&readers))
                .transpose()?,
            lease: running.tuning.pins(),
            frozen: running.tuning.frozen,
            streaming: running.streaming,
            heat_file: running.heat_dir.map(heat_file).transpose()?,
        };
        Ok(Executor::start(
            &self.adapters,
            &self.model,
            options,
            progress,
        )?)
    }

    pub fn usage(&self, context: &Context, held: &Held) -> Usage {
        usage::measure(self, context, held)
    }
}

pub(crate) fn context_options(shape: ContextShape, threads: u32) -> ContextOptions {
    ContextOptions {
        context: shape.context,
        sequences: shape.parallel,
        batch: shape.batch,
        cache: cache_type(shape.kv),
        threads,
    }
}

pub(crate) fn cache_type(kv: KvType) -> CacheType {
    match kv {
        KvType::F16 => CacheType::F16,
        KvType::Q8_0 => CacheType::Q8_0,
        KvType::Q4_0 => CacheType::Q4_0,
    }
}
