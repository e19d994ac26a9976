//! Places the dense layers: attention, shared layers and state.

use crate::HOST;
use crate::cut::{self, Run, fullness};
use crate::partial::{Contents, PartialPlan, Problem};
use crate::spread::spread;

/// One way to place the dense layers.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub problem: &'a Problem<'a>,
    pub devices: &'a [usize],
    /// The host keeps room for the executor.
    pub executor: bool,
    /// Each layer takes its experts along.
    pub with_experts: bool,
    /// The cut leaves each layer room for this percentage of its experts.
    pub cached_percent: u64,
    /// Devices that get only what the others cannot hold, to leave them room for experts.
    pub spared: &'a [usize],
}

/// The place that is fullest under the best division.
pub struct Deficit {
    pub place: String,
    pub needs: u64,
    pub has: u64,
}

impl<'a> Dense<'a> {
    pub fn new(problem: &'a Problem<'a>, devices: &'a [usize], executor: bool) -> Self {
        Self {
            problem,
            devices,
            executor,
            with_experts: false,
            cached_percent: 0,
            spared: &[],
        }
    }

    /// Whole layers, all on the devices.
    pub fn on_devices(&self) -> Option<PartialPlan<'a>> {
        self.after_host(0)
    }

    /// Whole layers on the devices; else their tensors; else the fewest layers on the host.
    pub fn with_fallbacks(&self) -> Option<PartialPlan<'a>> {
        let spilled = || {
            let counts = 1..=self.problem.sizes.all().end;
            counts.into_iter().find_map(|count| self.after_host(count))
        };
        self.on_devices()
            .or_else(|| spread(self.host_with(0)?, self.devices))
            .or_else(|| self.problem.pools.spill.then(spilled)?)
    }

    /// Why [`Self::with_fallbacks`] finds no way.
    pub fn deficit(&self) -> Deficit {
        let problem = self.problem;
        let all = problem.sizes.all();
        let start = |count| PartialPlan::new(problem, count, self.executor);
        let host_layers = match problem.pools.spill {
            true => all.clone().find(|&n| self.cut(&start(n)).is_some()),
            false => Some(0),
        };
        let plan = start(host_layers.unwrap_or(all.end));
        let rooms = plan.rooms(self.devices);
        let fullness = |bin: usize, run: &Run| fullness(self.bytes(run), rooms[bin]);
        let runs = cut::balance(all, 0..rooms.len(), &fullness);
        match cut::fullest(runs.into_iter().enumerate(), &fullness) {
            Some((bin, run)) if plan.ram_room().is_some() => {
                let name = &problem.devices()[self.devices[bin]].name;
                let margin = problem.margins.of(name);
                Deficit {
                    place: name.clone(),
                    needs: self.bytes(&run) + margin,
                    has: (rooms[bin] + margin).min(problem.devices()[self.devices[bin]].budget),
                }
            }
            _ => Deficit {
                place: HOST.to_owned(),
                needs: plan.ram_taken(),
                has: problem.input.machine.host.budget,
            },
        }
    }

    fn host_with(&self, layers: usize) -> Option<PartialPlan<'a>> {
        let plan = PartialPlan::new(self.problem, layers, self.executor);
        plan.ram_room().map(|_| plan)
    }

    fn after_host(&self, host_layers: usize) -> Option<PartialPlan<'a>> {
        let sizes = &self.problem.sizes;
        let mut plan = self.host_with(host_layers)?;
        for (&device, run) in self.devices.iter().zip(self.cut(&plan)?) {
            plan.devices[device] = Contents::running(run.clone(), sizes);
            if self.with_experts {
                plan.devices[device].hold_experts(run, sizes);
            }
        }
        Some(plan)
    }

    fn cut(&self, plan: &PartialPlan) -> Option<Vec<Run>> {
        let rooms = plan.rooms(self.devices);
        let fullness = |bin: usize, run: &Run| {
            let fullness = fullness(self.bytes(run), rooms[bin]);
            let free_to_fill = !self.spared.is_empty() && !self.spared.contains(&self.devices[bin]);
            if free_to_fill && fullness <= 1.0 {
                0.0
            } else {
                fullness
            }
        };
        let layers = plan.host.layers.end..self.problem.sizes.all().end;
        let strategy = self.problem.dense_strategy(self.devices);
        cut::cut(layers, rooms.len(), strategy, &fullness)
    }

    fn bytes(&self, run: &Run) -> u64 {
        let sizes = &self.problem.sizes;
        if self.with_experts {
            sizes.with_experts(run, run)
        } else {
            sizes.dense(run) + sizes.experts.of(run) * self.cached_percent / 100
        }
    }
}
