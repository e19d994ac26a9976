//! One GGUF file of a model, with its weights in the places that a placement gives them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use berth_experts::{Adapters, PlacedDevice, expert_layer, expert_pattern, mapped_type};
use berth_ggml::{Context, Device, LoadMode, Model, ModelOptions};
use berth_plan::{DevicePlacement, Placement};
use berth_protocol::HostKernels;
use berth_store::ModelFiles;

use super::options::{context_options, dry_run_options, open_device};
use super::pattern;
use crate::Error;

pub(super) struct ModelPart {
    pub model: Arc<Model>,
    pub files: ModelFiles,
    pub placement: Placement,
    pub mode: LoadMode,
    /// In the order of the placement's.
    pub devices: Vec<Device>,
    pub adapters: Adapters,
    /// The executor's accelerator serves some layer on the host.
    pub accelerated: bool,
}

impl ModelPart {
    pub fn load(
        path: &Path,
        placement: &Placement,
        mode: LoadMode,
        kernels: HostKernels,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self, Error> {
        let files = ModelFiles::open(path)?;
        let devices = (placement.devices.iter())
            .map(|placed| open_device(&placed.name, &placed.address))
            .collect::<Result<Vec<_>, _>>()?;

        let mut options = match mode {
            LoadMode::DryRun => dry_run_options(&files),
            LoadMode::Map | LoadMode::Copy => ModelOptions {
                mode,
                ..ModelOptions::default()
            },
        };
        options.pipelined = placement.shape.pipelined;
        let mut executor_layers: BTreeSet<u32> = files
            .tensors()
            .iter()
            .filter_map(|tensor| expert_layer(&tensor.name))
            .collect();
        for (placed, &device) in placement.devices.iter().zip(&devices) {
            executor_layers.retain(|layer| !placed.expert_layers.contains(layer));
            // In a pipeline they lie with their layers anyway.
            if !placed.expert_layers.is_empty() && !options.pipelined {
                options
                    .overrides
                    .push((expert_pattern(&placed.expert_layers), device.buffer_type()));
            }
            if !placed.tensors.is_empty() {
                let tensors = pattern::of_names(&placed.tensors);
                options.overrides.push((tensors, device.buffer_type()));
            }
            if placed.is_scheduled() {
                options.devices.push((device, placed.dense_layers));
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
                .map(|placed| placed.dense_layers)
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
        adapters.attach(&model)?;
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

    pub fn context(&self, threads: u32) -> Result<Context, Error> {
        let options = context_options(&self.model, self.placement.shape, threads);
        Ok(Context::new(&self.model, &options)?)
    }

    pub fn placed_devices(&self) -> Vec<PlacedDevice<'_>> {
        self.placement
            .devices
            .iter()
            .zip(self.devices.clone())
            .collect()
    }
}
