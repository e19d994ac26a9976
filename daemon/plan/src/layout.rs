//! A plan in the making: what lies where so far, and how much room is left.

use berth_api::{KernelUse, Place, Plan};

use crate::cut::Run;
use crate::kernels::Assignment;
use crate::planned::HostFacts;
use crate::pools::Pools;
use crate::sizes::Sizes;
use crate::{
    Device, DeviceKind, DevicePlacement, ExpertRun, FULL_STAGING, HOST, MIN_STAGING, Margins,
    PinDemand, Placement, PlanInput, Planned,
};

/// What every step of one attempt works from.
pub struct Task<'a> {
    pub request: PlanInput<'a>,
    pub margins: &'a Margins,
    pub pools: &'a Pools,
    pub sizes: Sizes<'a>,
}

impl Task<'_> {
    pub fn devices(&self) -> &[Device] {
        &self.request.machine.devices
    }
}

/// What lies on one place.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub layers: Run,
    pub expert_layers: Vec<u32>,
    /// Of layers that run elsewhere: each tensor's layer and name.
    pub tensors: Vec<(usize, String)>,
    pub cold_runs: Vec<ExpertRun>,
    pub weights: u64,
    pub state: u64,
    /// The engine's compute buffer.
    pub buffer: u64,
    pub scratch: u64,
    pub stream: u64,
    /// The experts of `expert_layers`.
    pub whole: u64,
    pub cache: u64,
    pub cold: u64,
}

impl Load {
    pub fn running(layers: Run, sizes: &Sizes) -> Self {
        Self {
            weights: sizes.weights_for(&layers),
            state: sizes.state.of(&layers),
            buffer: sizes.buffer_for(&layers),
            layers,
            ..Self::default()
        }
    }

    /// Takes the experts of these layers, as plain engine tensors.
    pub fn hold_experts(&mut self, layers: Run, sizes: &Sizes) {
        self.whole = sizes.experts.of(&layers);
        let routed = layers.filter(|&layer| sizes.survey.layers[layer].experts.is_some());
        self.expert_layers = routed.map(|layer| layer as u32).collect();
        if self.whole > 0 {
            self.buffer = self.buffer.max(sizes.compute.experts);
        }
    }

    pub fn total(&self) -> u64 {
        self.weights + self.state + self.compute() + self.whole + self.cache + self.cold
    }

    fn compute(&self) -> u64 {
        self.buffer + self.scratch + self.stream
    }

    fn place(&self, name: &str, budget: u64, output: usize) -> Place {
        let layers = self.layers.start..self.layers.end.min(output);
        Place {
            name: name.to_owned(),
            budget,
            layers: layers.map(|layer| layer as u32).collect(),
            output: self.layers.contains(&output),
            expert_layers: self.expert_layers.clone(),
            weights: self.weights,
            state: self.state,
            compute: self.compute(),
            hot: self.whole + self.cache,
            cold: self.cold,
            total: self.total(),
            mapped: 0,
            repacked: 0,
        }
    }

    fn placement(&self, device: &Device) -> DevicePlacement {
        DevicePlacement {
            name: device.name.clone(),
            address: device.address.clone(),
            dense_layers: self.layers.len() as u32,
            expert_layers: self.expert_layers.clone(),
            tensors: self.tensors.iter().map(|(_, name)| name.clone()).collect(),
            hot_cache: self.cache,
            cold: self.cold_runs.clone(),
            scratch: self.scratch,
            stream: self.stream,
        }
    }
}

#[derive(Clone)]
pub struct Layout<'a> {
    pub task: &'a Task<'a>,
    pub host: Load,
    /// For each of the machine's devices.
    pub loads: Vec<Load>,
    /// Why devices of the expert pools got no experts.
    pub passed_over: Vec<String>,
    /// Of the host's experts, those of the layers that ggml repacks.
    pub repacked_experts: u64,
    pub kernels: Vec<KernelUse>,
}

impl<'a> Layout<'a> {
    /// Empty devices, and a host that runs the first `host_layers` and may keep room for the executor.
    pub fn new(task: &'a Task<'a>, host_layers: usize, executor: bool) -> Self {
        let (sizes, survey) = (&task.sizes, task.sizes.survey);
        let mut host = Load::running(0..host_layers, sizes);
        host.weights += survey.input;
        if host.layers.contains(&sizes.output()) {
            host.weights -= survey.tied;
        }
        host.buffer +=
            sizes.compute.inputs + survey.logits * sizes.shape.outputs(survey.whole_inputs);
        if executor {
            host.scratch = sizes.scratch;
            if !task.request.settings.mmap {
                // The executor's tensors are read whole, whichever device has a copy.
                host.cold = sizes.all_experts();
            }
        }
        Self {
            task,
            host,
            loads: vec![Load::default(); task.devices().len()],
            passed_over: Vec::new(),
            repacked_experts: 0,
            kernels: Vec::new(),
        }
    }

    /// What the host and the unified devices take of their one pool, margins included.
    pub fn pool_taken(&self) -> u64 {
        let margins = self.task.margins;
        let devices = self.task.devices().iter().zip(&self.loads);
        let unified = devices
            .filter(|(device, _)| device.unified)
            .map(|(device, load)| load.total() + margins.of(&device.name));
        self.host.total() + margins.of(HOST) + unified.sum::<u64>()
    }

    /// `None` when the pool is passed already.
    pub fn pool_room(&self) -> Option<u64> {
        let pool = self.task.request.machine.host.budget;
        pool.checked_sub(self.pool_taken())
    }

    /// How much each of `set` can still take, all at once.
    pub fn rooms(&self, set: &[usize]) -> Vec<u64> {
        let devices = self.task.devices();
        let sharing = set.iter().filter(|&&d| devices[d].unified).count() as u64;
        let room = |&d: &usize| {
            let taken = self.loads[d].total() + self.task.margins.of(&devices[d].name);
            let own = devices[d].budget.saturating_sub(taken);
            if devices[d].unified {
                own.min(self.pool_room().unwrap_or(0) / sharing)
            } else {
                own
            }
        };
        set.iter().map(room).collect()
    }

    pub fn room(&self, device: usize) -> u64 {
        self.rooms(&[device])[0]
    }

    /// The devices that hold anything, in the plan's order.
    pub fn used(&self) -> impl Iterator<Item = (&Device, &Load)> {
        let devices = self.task.pools.devices().into_iter();
        devices
            .map(|d| (&self.task.devices()[d], &self.loads[d]))
            .filter(|(_, load)| load.total() > 0 || !load.layers.is_empty())
    }

    pub fn sum(&self, bytes: impl Fn(&Load) -> u64) -> u64 {
        self.loads.iter().map(bytes).sum()
    }

    /// Whether the host may have to compute any of this layer's experts.
    pub fn host_runs_experts(&self, layer: usize) -> bool {
        let experts = self.task.sizes.survey.layers[layer].experts;
        let on_devices = self.cold_runs(layer).map(|run| run.experts.len());
        self.experts_on_host() > 0
            && on_devices.sum::<usize>() < experts.map_or(0, |it| it.count as usize)
    }

    /// Whether the executor may give a device some of this layer's experts.
    pub fn shares_experts(&self, layer: usize) -> bool {
        self.sum(|load| load.cache + load.stream) > 0 || self.cold_runs(layer).next().is_some()
    }

    fn cold_runs(&self, layer: usize) -> impl Iterator<Item = &ExpertRun> {
        let runs = self.loads.iter().flat_map(|load| &load.cold_runs);
        runs.filter(move |run| run.layer as usize == layer)
    }

    /// The experts that no device holds whole or cold. Some of them may be hot at any time.
    fn experts_from_host(&self) -> u64 {
        self.task.sizes.all_experts() - self.sum(|load| load.whole + load.cold)
    }

    /// The most that the host computes at one time, as the caches may repeat a cold device.
    pub fn experts_on_host(&self) -> u64 {
        let (cached, cold) = (self.sum(|load| load.cache), self.sum(|load| load.cold));
        let from_host = self.experts_from_host();
        from_host.saturating_sub(cached.saturating_sub(cold))
    }

    pub fn pin_demand(&self) -> PinDemand {
        let local = |device: &Device| device.kind != DeviceKind::Remote;
        let engine = self
            .used()
            .any(|(device, load)| local(device) && !load.layers.is_empty());
        let engine = if engine { self.host.buffer } else { 0 };
        let uploads = u64::from(self.sum(|load| load.cache + load.stream) > 0);
        PinDemand {
            min: engine + uploads * MIN_STAGING,
            max: engine + uploads * FULL_STAGING + self.experts_from_host() - self.repacked_experts,
        }
    }

    /// The most that the model will pin.
    pub fn pin_limit(&self) -> u64 {
        let request = &self.task.request;
        let allowed = request.policy.pin.unwrap_or(u64::MAX);
        (self.pin_demand().max).min(allowed.min(request.machine.host.pin_cap))
    }

    /// `explain` gives the reasons for the finished layout.
    pub fn finish(mut self, explain: impl FnOnce(&Self) -> Vec<String>) -> Planned {
        let Task { request, sizes, .. } = self.task;
        let devices: Vec<_> = (self.used())
            .map(|(device, load)| load.placement(device))
            .collect();
        let kernels = Assignment::new(&self, &devices);
        self.host.weights += kernels.added_bytes;
        self.repacked_experts = (kernels.repacked_expert_layers())
            .map(|layer| sizes.survey.layers[layer].expert_bytes())
            .sum();
        self.kernels = kernels.summary();

        let (host, output) = (request.machine.host, sizes.output());
        let mut planned = Planned {
            plan: Plan {
                context: sizes.shape.context,
                notes: Vec::new(),
                devices: (self.used())
                    .map(|(device, load)| load.place(&device.name, device.budget, output))
                    .collect(),
                host: Place {
                    repacked: kernels.repacked_bytes(),
                    ..self.host.place(HOST, host.budget, output)
                },
                pin: self.pin_limit(),
                kernels: self.kernels.clone(),
            },
            placement: Placement {
                shape: sizes.shape,
                host_layers: self.host.layers.len() as u32,
                devices,
                host_scratch: self.host.scratch,
                pin: self.pin_demand(),
                repacking: kernels.repacking(),
            },
            reasons: explain(&self),
            host: HostFacts {
                pool: host.budget,
                unified: self.used().map(|(device, _)| device.unified).collect(),
                lazy: sizes.survey.lazy,
                mmap: request.settings.mmap,
                repacked_experts: self.repacked_experts,
            },
        };
        planned.settle_host();
        planned
    }
}
