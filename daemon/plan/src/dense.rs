//! Places the dense layers: attention, shared layers and state.

use crate::cut::{self, Run, share};
use crate::layout::{Layout, Load, Task};
use crate::spread::spread;
use crate::{HOST, Strategy};

/// One way to place the dense layers.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub task: &'a Task<'a>,
    pub devices: &'a [usize],
    /// The host keeps room for the executor.
    pub executor: bool,
    /// Each layer takes its experts along.
    pub with_experts: bool,
    /// Devices that get only what the others cannot hold, to leave them room for experts.
    pub spared: &'a [usize],
}

/// The place that is fullest under the best division.
pub struct Lack {
    pub place: String,
    pub needs: u64,
    pub has: u64,
}

impl<'a> Dense<'a> {
    pub fn new(task: &'a Task<'a>, devices: &'a [usize], executor: bool) -> Self {
        Self {
            task,
            devices,
            executor,
            with_experts: false,
            spared: &[],
        }
    }

    /// Whole layers, all on the devices.
    pub fn on_devices(&self) -> Option<Layout<'a>> {
        self.after_host(0)
    }

    /// Whole layers on the devices; else their tensors; else the fewest layers on the host.
    pub fn anyhow(&self) -> Option<Layout<'a>> {
        let spilled = || {
            let counts = 1..=self.task.sizes.all().end;
            counts.into_iter().find_map(|count| self.after_host(count))
        };
        self.on_devices()
            .or_else(|| spread(self.host_with(0)?, self.devices, self.strategy()))
            .or_else(|| self.task.pools.spill.then(spilled)?)
    }

    /// Why [`Self::anyhow`] finds no way.
    pub fn lack(&self) -> Lack {
        let task = self.task;
        let all = task.sizes.all();
        let start = |count| Layout::new(task, count, self.executor);
        let host_layers = match task.pools.spill {
            true => all.clone().find(|&n| self.cut(&start(n)).is_some()),
            false => Some(0),
        };
        let layout = start(host_layers.unwrap_or(all.end));
        let rooms = layout.rooms(self.devices);
        let share = |lane: usize, run: &Run| share(self.bytes(run), rooms[lane]);
        let runs = cut::balance(all, 0..rooms.len(), &share);
        match cut::fullest(runs.into_iter().enumerate(), &share) {
            Some((lane, run)) if layout.pool_room().is_some() => {
                let name = &task.devices()[self.devices[lane]].name;
                let margin = task.margins.of(name);
                Lack {
                    place: name.clone(),
                    needs: self.bytes(&run) + margin,
                    has: (rooms[lane] + margin).min(task.devices()[self.devices[lane]].budget),
                }
            }
            _ => Lack {
                place: HOST.to_owned(),
                needs: layout.pool_taken(),
                has: task.request.machine.host.budget,
            },
        }
    }

    fn host_with(&self, layers: usize) -> Option<Layout<'a>> {
        let layout = Layout::new(self.task, layers, self.executor);
        layout.pool_room().map(|_| layout)
    }

    fn after_host(&self, host_layers: usize) -> Option<Layout<'a>> {
        let sizes = &self.task.sizes;
        let mut layout = self.host_with(host_layers)?;
        for (&device, run) in self.devices.iter().zip(self.cut(&layout)?) {
            layout.loads[device] = Load::running(run.clone(), sizes);
            if self.with_experts {
                layout.loads[device].hold_experts(run, sizes);
            }
        }
        Some(layout)
    }

    fn cut(&self, layout: &Layout) -> Option<Vec<Run>> {
        let rooms = layout.rooms(self.devices);
        let share = |lane: usize, run: &Run| {
            let share = share(self.bytes(run), rooms[lane]);
            let free_to_fill =
                !self.spared.is_empty() && !self.spared.contains(&self.devices[lane]);
            if free_to_fill && share <= 1.0 {
                0.0
            } else {
                share
            }
        };
        let layers = layout.host.layers.end..self.task.sizes.all().end;
        cut::cut(layers, rooms.len(), self.strategy(), &share)
    }

    fn bytes(&self, run: &Run) -> u64 {
        let sizes = &self.task.sizes;
        if self.with_experts {
            sizes.with_experts(run, run)
        } else {
            sizes.dense(run)
        }
    }

    fn strategy(&self) -> Strategy {
        let task = self.task;
        let wanted = task.request.policy.dense_strategy;
        (task.pools.dense).strategy(wanted, self.devices, task.devices())
    }
}
