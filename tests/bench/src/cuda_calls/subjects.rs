//! One prompt and some decoded tokens, through berthd and through the plain engine.

use berth_api::Plan;
use berth_experts::expert_pattern;
use berth_ggml::{Batch, CacheType, Context, ContextOptions, Device, ModelOptions};
use serde_json::json;

use super::counts::{Added, Counts};
use crate::Result;
use crate::client::{COMPLETIONS, random_tokens};
use crate::model::Model;
use crate::server::{Berth, MODEL_NAME, PARALLEL, Server};

/// Enough for a graph to be captured.
const WARM_UP: usize = 4;
const DECODED: usize = 16;

pub struct Counted {
    /// For each token.
    pub prefill: Counts,
    pub decode: Counts,
    /// Experts that the cache took in around the prompt.
    pub cache_uploads: u64,
}

pub fn berth(model: &Model, config: &str, prompt: usize) -> (Counted, Plan) {
    let mut berth = Berth::start(model, None, config);
    let complete = |prompt, seed, tokens| {
        let request = json!({
            "model": MODEL_NAME, "prompt": random_tokens(model, prompt, seed),
            "max_tokens": tokens, "ignore_eos": true,
        });
        Added::by(|| drop(berth.socket().post(COMPLETIONS, &request).json(200)))
    };
    // The stream's trials come first.
    complete(prompt.min(256), 0, WARM_UP);
    let uploads = || berth.status().cache.map_or(0, |it| it.uploads);
    // An expert on its way into the cache would be streamed too.
    berth.wait_for_pins();
    let before = uploads();
    let prefill = complete(prompt, 1, 1).each(prompt);
    // An upload is counted in the step after its arrival.
    berth.wait_for_pins();
    complete(1, 4, 1);
    let cache_uploads = uploads() - before;
    let short = complete(1, 2, WARM_UP);
    let decode = complete(1, 3, WARM_UP + DECODED).less(short).each(DECODED);
    let plan = berth.status().plan.expect("a plan");
    berth.stop();
    (
        Counted {
            prefill,
            decode,
            cache_uploads,
        },
        plan,
    )
}

/// With every expert on the host, as llama.cpp's `--cpu-moe` has it.
pub fn plain(model: &Model, batch: u32, prompt: usize) -> Result<Counted> {
    let card = Device::local()
        .into_iter()
        .find(|it| it.cuda_ordinal() == Some(0));
    let experts = expert_pattern(&Vec::from_iter(0..model.layers as u32));
    let options = ModelOptions {
        devices: vec![(
            card.ok_or("the CUDA plug-in did not load")?,
            u16::MAX.into(),
        )],
        overrides: vec![(experts, Device::cpu()?.buffer_type())],
        ..ModelOptions::default()
    };
    let loaded = berth_ggml::Model::load(&model.path, &options, &mut |_| {})?;
    let options = ContextOptions {
        context: model.context as u32,
        sequences: PARALLEL as u32,
        batch,
        step: batch,
        outputs: PARALLEL as u32,
        cache: CacheType::F16,
        threads: berth_worker::cores(),
    };
    let (mut context, mut length) = (Context::new(&loaded, &options)?, 0);
    let mut steps = |count, tokens: usize| {
        Added::by(|| {
            for _ in 0..count {
                let mut batch = Batch::default();
                for left in (0..tokens).rev() {
                    batch.push(100, 0, length, left == 0);
                    length += 1;
                }
                context.step(batch).expect("a step");
            }
        })
    };
    let tokens = prompt.min(batch as usize);
    let prefill = steps(prompt / tokens, tokens).each(prompt);
    steps(WARM_UP, 1);
    Ok(Counted {
        prefill,
        decode: steps(DECODED, 1).each(DECODED),
        cache_uploads: 0,
    })
}
