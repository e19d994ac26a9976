//! Turns a partial plan into the user's plan and the worker's placement.

use berth_api::{Place, Plan};

use crate::kernels::KernelChoice;
use crate::partial::{Contents, PartialPlan, Problem};
use crate::planned::HostFacts;
use crate::{
    ContextShape, Device, DevicePlacement, HOST, Placement, Planned, batch, kernel_notes, notes,
};

pub fn finish(mut partial: PartialPlan) -> Planned {
    let Problem { input, sizes, .. } = partial.problem;
    let pipelined = batch::pipeline(&mut partial);
    let placement =
        |(device, held): (_, &Contents)| held.placement(device, partial.mailbox(device, held));
    let devices = Vec::from_iter(partial.used().map(placement));
    let kernels = KernelChoice::new(&partial, &devices);
    partial.host.weights += kernels.added_bytes;
    partial.repacked_experts = (kernels.repacked_expert_layers())
        .map(|layer| sizes.survey.layers[layer].expert_bytes())
        .sum();
    let uses = kernels.summary();
    let reasons = [
        notes::explain(&partial, pipelined),
        kernel_notes::explain(&uses),
    ]
    .concat();

    let (host, output) = (input.machine.host, sizes.output());
    let mut planned = Planned {
        plan: Plan {
            context: sizes.shape.context,
            batch: sizes.shape.batch,
            notes: Vec::new(),
            devices: partial
                .used()
                .map(|(device, held)| held.place(&device.name, device.budget, output))
                .collect(),
            host: Place {
                repacked: kernels.repacked_bytes(),
                ..partial.host.place(HOST, host.budget, output)
            },
            pin: partial.pin_limit(),
            kernels: uses,
        },
        placement: Placement {
            shape: ContextShape {
                pipelined,
                ..sizes.shape
            },
            host_layers: partial.host.layers.len() as u32,
            devices,
            checkpoints: partial.problem.checkpoints(),
            host_scratch: partial.host.scratch,
            pin: partial.pin_demand(),
            pinnable_experts: partial.pinnable_experts(),
            repacking: kernels.repacking(),
        },
        reasons,
        host: HostFacts {
            ram: host.budget,
            devices: partial
                .used()
                .map(|(device, held)| (device.clone(), held.whole))
                .collect(),
            may_pin: partial.may_pin(),
            lazy: sizes.survey.lazy,
            mmap: input.settings.mmap,
            repacked_experts: partial.repacked_experts,
        },
    };
    planned.settle_host();
    planned
}

impl Contents {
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

    fn placement(&self, device: &Device, mailbox: u64) -> DevicePlacement {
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
            mailbox,
        }
    }
}
