//! Measures state and compute buffers at a few contexts, between which they grow in a line.

use std::sync::Arc;

use berth_ggml::{Context, Device, Model, Result, StateTensor};
use berth_plan::{
    BATCH, Compute, ContextLength, ContextSettings, KvType, LARGE_BATCH, LEAST_DEFAULT_CONTEXT,
    Sample,
};

use super::devices::DummyDevices;
use crate::load::{cache_type, context_options, memory_kind};

/// Even a dry run keeps a record for each token, so longer contexts are read off the line.
const LONGEST: u32 = 1 << 20;

/// A search for the largest context reads nearly everything off the line anyway.
const LONGEST_FOR_SEARCH: u32 = 1 << 18;

/// Compute buffers bend where attention overtakes the FFN, so such a search gets one more sample,
/// at this fraction of the longest.
const BEND: u32 = 8;

struct Measured {
    context: u32,
    batch: u32,
    state: Vec<StateTensor>,
    compute: Compute,
}

pub fn take(
    model: &Arc<Model>,
    dummies: &DummyDevices,
    layers: usize,
    settings: &ContextSettings,
) -> Result<Vec<Sample>> {
    let limit = match settings.context {
        ContextLength::Max => LONGEST_FOR_SEARCH,
        _ => LONGEST,
    };
    let top = (settings.context)
        .most(model.trained_context(), memory_kind(model))
        .min(limit);
    let may_grow = settings.batch.is_none() && top >= LARGE_BATCH && !model.takes_whole_inputs();
    let mut measured = Vec::new();
    for batch in [settings.batch.unwrap_or(BATCH)]
        .into_iter()
        .chain(may_grow.then_some(LARGE_BATCH))
    {
        measured.extend(up_to(model, dummies, settings, top, batch)?);
    }

    // The other KV types serve only to advise, so they are worked out and not run.
    let types = [KvType::F16, KvType::Q8_0, KvType::Q4_0];
    let samples = types.into_iter().flat_map(|kv| {
        (measured.iter()).filter_map(move |measured| measured.sample(layers, settings.kv, kv))
    });
    Ok(samples.collect())
}

/// At one batch, in the order of their contexts.
fn up_to(
    model: &Arc<Model>,
    dummies: &DummyDevices,
    settings: &ContextSettings,
    top: u32,
    batch: u32,
) -> Result<Vec<Measured>> {
    let (search, least) = (settings.context == ContextLength::Max, batch.max(BATCH));
    let longest = measure(model, dummies, settings, top, batch)?;
    // A sliding window's cache stops growing at its own length.
    let rows = longest.state.iter().map(|tensor| tensor.rows);
    let window = rows.filter(|&rows| rows > least.into()).min();
    let window = window.filter(|_| model.window() > 0);
    let mut shorter = vec![least];
    shorter.extend(window.map(|rows| rows as u32));
    shorter.extend(search.then_some(top / BEND));
    shorter.extend((settings.context == ContextLength::Default).then_some(LEAST_DEFAULT_CONTEXT));
    shorter.retain(|context| (least..top).contains(context));
    shorter.sort_unstable();
    shorter.dedup();

    let mut measured = (shorter.into_iter())
        .map(|context| measure(model, dummies, settings, context, batch))
        .collect::<Result<Vec<_>>>()?;
    measured.push(longest);
    Ok(measured)
}

fn measure(
    model: &Arc<Model>,
    dummies: &DummyDevices,
    settings: &ContextSettings,
    tokens: u32,
    batch: u32,
) -> Result<Measured> {
    let options = context_options(model, settings.shape(tokens, batch, memory_kind(model)), 1);
    let uses = Context::new(model, &options)?.memory_use();
    let state = dummies.layers.take_state();
    let on = |device: Device| {
        let ours = uses
            .iter()
            .filter(|u| u.buffer_type == device.buffer_type());
        ours.map(|used| used.compute + used.state).sum::<u64>()
    };
    // State whose layer is unknown counts as compute, so that every device keeps room for it.
    let in_layers: u64 = state.iter().map(StateTensor::bytes).sum();
    let experts = on(dummies.experts.device());
    let compute = Compute {
        layers: (on(dummies.layers.device()).saturating_sub(in_layers)).max(experts),
        output: on(dummies.output.device()),
        experts,
        inputs: on(Device::cpu()?),
    };
    Ok(Measured {
        context: tokens,
        batch,
        state,
        compute,
    })
}

impl Measured {
    fn sample(&self, layers: usize, measured: KvType, kv: KvType) -> Option<Sample> {
        let mut state = vec![0; layers + 1];
        for tensor in &self.state {
            let tensor = tensor.retyped(cache_type(measured), cache_type(kv))?;
            state[tensor.layer.min(layers)] += tensor.bytes();
        }
        Some(Sample {
            context: self.context,
            kv,
            batch: self.batch,
            state,
            compute: self.compute,
        })
    }
}
