//! A survey's figures at one context, in the form that the planner asks for them.

use std::collections::BTreeMap;

use crate::cut::{Run, Sums};
use crate::{Compute, ContextShape, Experts, Survey};

const MAX_SCRATCH: u64 = 256 << 20;

/// A prefill fills one batch of this many experts while it computes another.
const STREAMED_EXPERTS: u64 = 8;

pub struct Sizes<'a> {
    pub survey: &'a Survey,
    pub shape: ContextShape,
    pub compute: Compute,
    pub weights: Sums,
    pub state: Sums,
    pub experts: Sums,
    /// The executor's activations for a whole batch.
    pub scratch: u64,
    pub stream: u64,
    /// One token's experts of each layout. A smaller cache is of no use.
    pub least_cache: u64,
}

impl<'a> Sizes<'a> {
    /// `None` when the survey does not cover this shape.
    pub fn new(survey: &'a Survey, shape: ContextShape) -> Option<Self> {
        let sample = survey.at(shape.context, shape.kv)?;
        let layers = || survey.layers.iter();
        let layouts: BTreeMap<u32, Experts> = layers()
            .filter_map(|layer| layer.experts)
            .map(|experts| (experts.layout, experts))
            .collect();
        let each = || layouts.values().map(Experts::each);
        let used = u64::from(survey.experts_used);
        let scratch = layouts.values().map(|experts| {
            (used * u64::from(shape.batch) * experts.scratch_per_use() + (64 << 10))
                .min(MAX_SCRATCH)
        });
        Some(Self {
            survey,
            shape,
            compute: sample.compute,
            weights: Sums::new(layers().map(|layer| layer.weight_bytes())),
            state: Sums::new(sample.state),
            experts: Sums::new(layers().map(|layer| layer.expert_bytes())),
            scratch: scratch.max().unwrap_or(0),
            stream: 2 * STREAMED_EXPERTS * each().max().unwrap_or(0),
            least_cache: used * each().sum::<u64>(),
        })
    }

    /// Every layer, and the output.
    pub fn all(&self) -> Run {
        0..self.survey.layers.len()
    }

    pub fn output(&self) -> usize {
        self.survey.layers.len() - 1
    }

    pub fn all_experts(&self) -> u64 {
        self.experts.of(&self.all())
    }

    /// The weights of a place that runs these layers.
    pub fn weights_for(&self, run: &Run) -> u64 {
        let common = self.has_layer(run).then_some(self.survey.common);
        self.weights.of(run) + common.unwrap_or(0)
    }

    /// The compute buffer of a place that runs these layers.
    pub fn buffer_for(&self, run: &Run) -> u64 {
        let layers = self.has_layer(run).then_some(self.compute.layers);
        let output = run.contains(&self.output()).then_some(self.compute.output);
        layers.max(output).unwrap_or(0)
    }

    /// All that these layers take on a device, without their experts.
    pub fn dense(&self, run: &Run) -> u64 {
        self.weights_for(run) + self.state.of(run) + self.buffer_for(run)
    }

    /// All that a device takes for these layers and the whole experts of those.
    pub fn with_experts(&self, layers: &Run, experts: &Run) -> u64 {
        let buffer = self.compute.experts.saturating_sub(self.buffer_for(layers));
        match self.experts.of(experts) {
            0 => self.dense(layers),
            bytes => self.dense(layers) + bytes + buffer,
        }
    }

    fn has_layer(&self, run: &Run) -> bool {
        run.start < run.end.min(self.output())
    }
}
