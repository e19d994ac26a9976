//! Computes the assignments that are left to the host.

use berth_kernels::{Assignment as KernelRow, Kernels};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::Result;
use crate::device_queue::DeviceQueue;
use crate::expert_batch::Assignment;
use crate::run::SubgraphRun;
use crate::weights::ExpertWeights;

pub(crate) struct Host {
    /// On ggml's kernels. It keeps the results of both kinds.
    pub queue: DeviceQueue,
    /// `None` where the host uses ggml's throughout.
    pub kernels: Option<Kernels>,
}

impl Host {
    /// Adds the rows of `assignments`, which are in rising order, to the queue's results.
    pub(crate) fn compute(
        &mut self,
        run: &SubgraphRun,
        weights: &ExpertWeights,
        assignments: &mut [Assignment],
    ) -> Result<()> {
        if assignments.is_empty() {
            return Ok(());
        }
        if let Some((kernels, fused)) = self.kernels.as_mut().zip(run.subgraph.fused.as_ref()) {
            let (layer, rows) = (fused.layer(), assignments.iter().map(|it| it.row));
            let output = self.queue.results.add(rows, run.output_width());
            kernels.take_input(&layer, run.input);
            kernels.run(&layer, kernel_rows(run, assignments), output);
            return Ok(());
        }
        // Padding would cost the host as much as real experts, and one token needs none.
        let slots = Some(weights.experts).filter(|_| run.routing.tokens == 1);
        let tensors = &weights.layers[run.subgraph.layer].tensors;
        self.queue
            .start_all(run, (tensors, slots), assignments, false)?;
        self.queue.collect(run);
        Ok(())
    }

    /// Computes every row straight into the output. False if berth's kernels cannot run this layer.
    ///
    /// # Safety
    /// The subgraph's input and output lie on the host, and nothing else uses them meanwhile.
    pub(crate) unsafe fn compute_in_place(
        &mut self,
        run: &SubgraphRun,
        all: &[Assignment],
    ) -> bool {
        let subgraph = run.subgraph;
        let Some((kernels, fused)) = self.kernels.as_mut().zip(subgraph.fused.as_ref()) else {
            return false;
        };
        let layer = fused.layer();
        // SAFETY: the caller's promise. They may overlap, but the input is let go first.
        unsafe {
            kernels.take_input(&layer, cast_slice(subgraph.input.host_bytes()));
            let output = cast_slice_mut(subgraph.output.host_bytes_mut());
            kernels.run(&layer, kernel_rows(run, all), output);
        }
        true
    }
}

fn kernel_rows(run: &SubgraphRun, assignments: &[Assignment]) -> impl Iterator<Item = KernelRow> {
    let rows_per_input = run.subgraph.rows_per_input();
    (assignments.iter().enumerate()).map(move |(output, it)| KernelRow {
        expert: it.slot,
        input: it.row / rows_per_input,
        output,
    })
}
