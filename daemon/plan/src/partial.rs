//! A plan in the making: what lies where so far, and how much room is left.

use crate::cut::Run;
use crate::pools::Pools;
use crate::sizes::Sizes;
use crate::{
    Device, DeviceKind, ExpertRun, FULL_STAGING, HOST, MIN_STAGING, Margins, PinDemand, PlanInput,
    Strategy,
};

/// After the system text, at the last user message, before the answer, and one to spare.
const CHECKPOINTS_EACH: u64 = 4;
/// Checkpoints take at most this many bytes, and the host's budget divided by this.
const MOST_CHECKPOINTS: u64 = 1 << 30;
const CHECKPOINT_DIVISOR: u64 = 16;

/// What is to be placed, at one context.
pub struct Problem<'a> {
    pub input: PlanInput<'a>,
    pub margins: &'a Margins,
    pub pools: &'a Pools,
    pub sizes: Sizes<'a>,
}

impl Problem<'_> {
    pub fn devices(&self) -> &[Device] {
        &self.input.machine.devices
    }

    /// The host's bytes for checkpoints. The state has room for one of each sequence at least.
    pub fn checkpoints(&self) -> u64 {
        let wanted = CHECKPOINTS_EACH * self.sizes.state.of(&self.sizes.all());
        let limit = MOST_CHECKPOINTS.min(self.input.machine.host.budget / CHECKPOINT_DIVISOR);
        wanted.min(limit) * u64::from(self.sizes.shape.takes_checkpoints(self.input.survey.memory))
    }

    pub fn dense_strategy(&self, set: &[usize]) -> Strategy {
        (self.pools.dense).strategy(self.input.policy.dense_strategy, set, self.devices())
    }

    pub fn hot_strategy(&self, set: &[usize]) -> Strategy {
        (self.pools.hot).strategy(self.input.policy.hot_strategy, set, self.devices())
    }
}

/// What lies on one place.
#[derive(Clone, Debug, Default)]
pub struct Contents {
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

impl Contents {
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

    pub fn compute(&self) -> u64 {
        self.buffer + self.scratch + self.stream
    }
}

#[derive(Clone)]
pub struct PartialPlan<'a> {
    pub problem: &'a Problem<'a>,
    pub host: Contents,
    /// For each of the machine's devices.
    pub devices: Vec<Contents>,
    /// Why devices of the expert pools got no experts.
    pub passed_over: Vec<String>,
    /// Of the host's experts, those of the layers that ggml repacks.
    pub repacked_experts: u64,
}

impl<'a> PartialPlan<'a> {
    /// Empty devices. The host runs the first `host_layers`, and may keep room for the executor.
    pub fn new(problem: &'a Problem<'a>, host_layers: usize, executor: bool) -> Self {
        let (sizes, survey) = (&problem.sizes, problem.sizes.survey);
        let mut host = Contents::running(0..host_layers, sizes);
        host.weights += survey.input;
        host.state += problem.checkpoints();
        if host.layers.contains(&sizes.output()) {
            host.weights -= survey.tied;
        }
        host.buffer +=
            sizes.compute.inputs + survey.logits * sizes.shape.outputs(survey.whole_inputs());
        if executor {
            let devices = problem
                .pools
                .devices()
                .into_iter()
                .map(|it| &problem.devices()[it]);
            let mailboxes = devices
                .clone()
                .filter(|it| it.kind != DeviceKind::Remote)
                .count() as u64;
            let rows = sizes.rows * u64::from(devices.count() > 0);
            host.scratch = sizes.scratch + rows + mailboxes * sizes.mailbox;
            if !problem.input.settings.mmap {
                // The executor's tensors are read whole, whichever device has a copy.
                host.cold = sizes.all_experts();
            }
        }
        Self {
            problem,
            host,
            devices: vec![Contents::default(); problem.devices().len()],
            passed_over: Vec::new(),
            repacked_experts: 0,
        }
    }

    /// What the host and the unified devices take of the RAM that they share, margins included.
    pub fn ram_taken(&self) -> u64 {
        let margins = self.problem.margins;
        let devices = self.problem.devices().iter().zip(&self.devices);
        let unified =
            devices.map(|(device, held)| device.of_ram(held.total() + margins.of(&device.name)));
        self.host.total() + margins.of(HOST) + unified.sum::<u64>()
    }

    /// `None` when they exceed the host's budget already.
    pub fn ram_room(&self) -> Option<u64> {
        let ram = self.problem.input.machine.host.budget;
        ram.checked_sub(self.ram_taken())
    }

    /// How much each of `set` can still take, all at once.
    pub fn rooms(&self, set: &[usize]) -> Vec<u64> {
        let devices = self.problem.devices();
        let sharing = set.iter().filter(|&&d| devices[d].unified).count() as u64;
        let room = |&d: &usize| {
            let taken = self.devices[d].total() + self.problem.margins.of(&devices[d].name);
            let own = devices[d].budget.saturating_sub(taken);
            if devices[d].unified {
                own.min(
                    devices[d].dedicated.saturating_sub(taken)
                        + self.ram_room().unwrap_or(0) / sharing,
                )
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
    pub fn used(&self) -> impl Iterator<Item = (&Device, &Contents)> {
        let devices = self.problem.pools.devices().into_iter();
        devices
            .map(|d| (&self.problem.devices()[d], &self.devices[d]))
            .filter(|(_, held)| held.total() > 0 || !held.layers.is_empty())
    }

    pub fn sum(&self, bytes: impl Fn(&Contents) -> u64) -> u64 {
        self.devices.iter().map(bytes).sum()
    }

    /// Whether the host may have to compute any of this layer's experts.
    pub fn host_runs_experts(&self, layer: usize) -> bool {
        let experts = self.problem.sizes.survey.layers[layer].experts;
        let on_devices = self.cold_runs(layer).map(|run| run.experts.len());
        let is_whole = |held: &Contents| held.expert_layers.contains(&(layer as u32));
        (self.experts_on_host() > 0 && !self.devices.iter().any(is_whole))
            && on_devices.sum::<usize>() < experts.map_or(0, |it| it.count as usize)
    }

    /// Whether the executor may give a device some of this layer's experts.
    pub fn shares_experts(&self, layer: usize) -> bool {
        self.sum(|held| held.cache + held.stream) > 0 || self.cold_runs(layer).next().is_some()
    }

    fn cold_runs(&self, layer: usize) -> impl Iterator<Item = &ExpertRun> {
        let runs = self.devices.iter().flat_map(|held| &held.cold_runs);
        runs.filter(move |run| run.layer as usize == layer)
    }

    /// The experts that no device holds whole or cold. Some of them may be hot at any time.
    fn experts_from_host(&self) -> u64 {
        self.problem.sizes.all_experts() - self.sum(|held| held.whole + held.cold)
    }

    /// The most that the host computes at one time, as the caches may repeat a cold device.
    pub fn experts_on_host(&self) -> u64 {
        let (cached, cold) = (self.sum(|held| held.cache), self.sum(|held| held.cold));
        let from_host = self.experts_from_host();
        from_host.saturating_sub(cached.saturating_sub(cold))
    }

    /// A local GPU has one if the executor copies to it.
    pub fn mailbox(&self, device: &Device, held: &Contents) -> u64 {
        let sizes = &self.problem.sizes;
        let elsewhere = |layer: usize| {
            let mut whole = self.devices.iter().flat_map(|held| &held.expert_layers);
            sizes.survey.layers[layer].experts.is_some() && !whole.any(|&it| it as usize == layer)
        };
        let takes_part = held.scratch > 0 || held.layers.clone().any(elsewhere);
        sizes.mailbox * u64::from(takes_part && device.kind != DeviceKind::Remote)
    }

    /// Where a GPU takes of the RAM, only the experts for which the host has booked some.
    pub fn pinnable_experts(&self) -> Option<u64> {
        let past_budget = (self.ram_taken()).saturating_sub(self.problem.input.machine.host.budget);
        let resident = self
            .host
            .cold
            .saturating_sub(past_budget + self.repacked_experts);
        self.used()
            .any(|(device, _)| device.unified)
            .then_some(resident)
    }

    pub fn pin_demand(&self) -> PinDemand {
        let local = |device: &Device| device.kind != DeviceKind::Remote;
        let on_gpu = (self.used()).any(|(device, held)| local(device) && !held.layers.is_empty());
        let mailboxes = self.used().map(|(device, held)| self.mailbox(device, held));
        let buffers = self.host.buffer * u64::from(on_gpu) + mailboxes.sum::<u64>();
        let uploads = u64::from(self.sum(|held| held.cache + held.stream) > 0);
        let experts = self.experts_from_host() - self.repacked_experts;
        PinDemand {
            min: buffers + uploads * MIN_STAGING,
            max: buffers
                + uploads * FULL_STAGING
                + experts.min(self.pinnable_experts().unwrap_or(experts)),
        }
    }

    /// By the pin cap and the policy.
    pub fn may_pin(&self) -> u64 {
        let input = &self.problem.input;
        (input.policy.pin.unwrap_or(u64::MAX)).min(input.machine.host.pin_cap)
    }

    /// The most that the model will pin.
    pub fn pin_limit(&self) -> u64 {
        self.pin_demand().max.min(self.may_pin())
    }
}
