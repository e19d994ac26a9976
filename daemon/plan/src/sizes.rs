//! A survey's figures at one context, in the form that the planner asks for them.

use std::collections::BTreeMap;

use crate::cut::{Run, Sums};
use crate::{Compute, ContextSettings, ContextShape, Experts, MAX_SCRATCH, Survey};

/// A prefill passes experts through three buffers. Each takes about this much, within these counts
/// of experts: more would mean idle blocks, and fewer too many launches.
const STREAM_BUFFER: u64 = 48 << 20;
const STREAM_SLOTS: (u64, u64) = (4, 32);

/// A prompt of up to this many tokens takes the decode path.
const FEW_TOKENS: u32 = 8;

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
    /// For a device with little room.
    pub least_stream: u64,
    /// On the host, a batch's input and the rows that go to a device.
    pub rows: u64,
    pub mailbox: u64,
    /// One token's experts of each layout. A smaller cache is of no use.
    pub least_cache: u64,
}

impl<'a> Sizes<'a> {
    /// `None` when the survey does not cover this shape.
    pub fn new(
        survey: &'a Survey,
        settings: ContextSettings,
        context: u32,
        batch: u32,
    ) -> Option<Self> {
        let sample = survey.at(context, settings.kv, batch)?;
        let shape = settings.shape(context, batch, survey.memory);
        let layers = || survey.layers.iter();
        let layouts: BTreeMap<u32, Experts> = layers()
            .filter_map(|layer| layer.experts)
            .map(|experts| (experts.layout, experts))
            .collect();
        let used = u64::from(survey.experts_used);
        let scratch = layouts.values().map(|experts| {
            (used * u64::from(shape.batch) * experts.scratch_per_use() + (64 << 10))
                .min(MAX_SCRATCH)
        });
        let stream = |buffer: u64| {
            let of_layout = |experts: &Experts| {
                let slots = (buffer / experts.each()).clamp(STREAM_SLOTS.0, STREAM_SLOTS.1);
                // Each tensor is padded.
                3 * (slots.min((experts.count / 4).max(2).into()) * experts.each() + (16 << 10))
            };
            layouts.values().map(of_layout).max().unwrap_or(0)
        };
        let widest = |of: fn(&Experts) -> u32| layouts.values().map(of).max().unwrap_or(0);
        let (row, ids) = (
            4 * u64::from(widest(|it| it.width)),
            4 * u64::from(widest(|it| it.count)),
        );
        let (tokens, count) = (
            u64::from(shape.parallel.max(FEW_TOKENS)),
            layers().count() as u64,
        );
        // Rows in both directions, the router's ids, and for each layer its slot table.
        let mailbox = tokens * (2 * used * row + ids) + count * (ids + 256);
        Some(Self {
            survey,
            shape,
            compute: sample.compute,
            weights: Sums::new(layers().map(|layer| layer.weight_bytes())),
            state: Sums::new(sample.state),
            experts: Sums::new(layers().map(|layer| layer.expert_bytes())),
            scratch: scratch.max().unwrap_or(0),
            stream: stream(STREAM_BUFFER),
            least_stream: stream(0),
            rows: u64::from(shape.batch) * (used + 1) * row,
            mailbox: mailbox.next_multiple_of(64 << 10) * u64::from(row > 0),
            least_cache: used * layouts.values().map(Experts::each).sum::<u64>(),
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
