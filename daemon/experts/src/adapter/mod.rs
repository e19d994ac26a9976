//! The small ggml devices that feed the executor and the host back end.
//!
//! A [`proxy`] wraps each GPU that runs dense layers, and an [`accelerator`] serves the layers that
//! run on the host.

mod accelerator;
mod proxy;
mod shared;

use berth_ggml::{BufferType, Device, Model, ModelOptions};
use berth_host::Claims;
use berth_protocol::HostKernels;

pub use self::accelerator::mapped_type;
use self::shared::Shared;
use crate::names::expert_pattern;
use crate::weights::ExpertWeights;
use crate::{Result, support};

/// Joins the engine's devices for one model to its executor. Like those, it is never freed.
#[derive(Clone, Copy)]
pub struct Adapters(pub(crate) &'static Shared);

impl Adapters {
    /// Changes `options` so that the experts of `layers` go to the executor. `total_layers` counts
    /// the output, as the options' devices do. With `offloads`, a GPU takes over the host's dense
    /// products in a prefill, so those are left to ggml's CPU back end.
    pub fn install(
        options: &mut ModelOptions,
        layers: &[u32],
        total_layers: u32,
        kernels: HostKernels,
        offloads: bool,
    ) -> Self {
        let instructions = berth_host::instructions(kernels);
        let claims = match instructions.is_some() && !offloads {
            true if options.devices.is_empty() => Claims::All,
            true => Claims::Heavy,
            false => Claims::Nothing,
        };
        let on_devices = (options.devices.iter())
            .flat_map(|&(device, count)| (0..count).map(move |_| Some(device)));
        let mut dense_devices =
            vec![None; (total_layers as usize).saturating_sub(on_devices.clone().count())];
        dense_devices.extend(on_devices);
        let runs_dense = claims != Claims::Nothing && dense_devices.contains(&None);
        let shared: &Shared = Box::leak(Box::new(Shared {
            weights_type: accelerator::weights_type(),
            instructions,
            weights: Default::default(),
            programs: Default::default(),
            dense_devices,
            backends: Default::default(),
            state: Default::default(),
        }));
        let runs_a_layer = |place: Option<Device>| {
            layers
                .iter()
                .any(|&layer| shared.dense_device(layer) == place)
        };
        for (device, _) in
            (options.devices.iter_mut()).filter(|(device, _)| runs_a_layer(Some(*device)))
        {
            *device = proxy::device(*device, shared);
        }
        if runs_a_layer(None) || runs_dense {
            options
                .devices
                .push((accelerator::device(shared, claims), 0));
        }
        if !layers.is_empty() {
            options
                .overrides
                .push((expert_pattern(layers), shared.weights_type));
        }
        Self(shared)
    }

    /// Call once the model has been loaded, and before it gets a context. The model has to outlive
    /// every use of these adapters.
    pub fn attach(self, model: &Model) -> Result<()> {
        let weights = ExpertWeights::find(model, self.0.weights_type)?;
        *self.0.programs() = vec![None; weights.layers.len()];
        self.0.weights.get_or_init(|| weights);
        Ok(())
    }

    pub(crate) fn weights(self) -> &'static ExpertWeights {
        self.0.weights.get().expect("the model has been attached")
    }

    /// An operation of the executor's layers that `device` lacks, once the model has had a context.
    pub fn refusal(self, device: Device) -> Option<String> {
        let (weights, programs) = (self.weights(), self.0.programs());
        (weights.layers.iter().zip(&*programs)).find_map(|(layer, known)| {
            support::refusal(
                &known.as_ref()?.program,
                &weights.layouts[layer.layout],
                device,
            )
        })
    }

    /// The buffer type of the weights that the executor owns.
    pub fn weights_type(self) -> BufferType {
        self.0.weights_type
    }
}
