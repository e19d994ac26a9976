//! Holds the device's log-probabilities to the processor's.
//!
//! The two round differently, and rounding sometimes changes a token's experts. So the limits come
//! from a yardstick: how far the processor moves from itself when only its KV cache is rounded.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Experts, Options, PIN_ALL};
use crate::client::{COMPLETIONS, random_tokens};
use crate::model::Model;
use crate::server::{Berth, MODEL_NAME, ON_THE_HOST, Server};
use crate::table::{median, quantile, row};
use crate::{Result, attempt};

/// How many tokens each step adds to the prompt. A GPU has other kernels for each group.
const GROUPS: [&[usize]; 3] = [
    &[512, 33, 40, 48, 64, 100, 128, 200, 300],
    &[1; 64],
    &[2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 24, 31],
];
const TOKENS_COMPARED: usize = 5;
/// The error of a step that lists none of the compared tokens.
const UNRELATED: f64 = 100.0;
/// How many times the yardstick's error is still taken for rounding.
const TOLERANCE: f64 = 3.0;
/// In nats: room for a card's half-precision sums, and half of what one expert in eight is worth.
const LEAST_TYPICAL_LIMIT: f64 = 0.04;
/// In nats: room for a step whose experts changed, of which the yardstick may have none.
const LEAST_WORST_LIMIT: f64 = 1.0;

/// The likeliest next tokens after one step, likeliest first.
type Likeliest = Vec<(String, f64)>;

/// Feeds the same tokens to any server. Each request extends the last, whose prompt is cached.
fn walk(berth: &mut Berth, model: &Model) -> Vec<Likeliest> {
    let steps = GROUPS.concat();
    let tokens = random_tokens(model, steps.iter().sum(), 0);
    let mut length = 0;
    let step = |added: &usize| {
        let request = json!({
            "model": MODEL_NAME, "prompt": tokens[..length + added], "max_tokens": 1,
            "temperature": 0, "logprobs": 20, "ignore_eos": true,
        });
        let answer = berth.socket().post(COMPLETIONS, &request).json(200);
        let cached = &answer["usage"]["prompt_tokens_details"]["cached_tokens"];
        assert_eq!(
            cached, length,
            "the step did not have the size that it is to test"
        );
        length += added;
        let top = answer["choices"][0]["logprobs"]["top_logprobs"][0].clone();
        let top: BTreeMap<String, f64> = serde_json::from_value(top).expect("log-probabilities");
        let mut likeliest = Vec::from_iter(top);
        likeliest.sort_by(|a, b| b.1.total_cmp(&a.1));
        likeliest
    };
    steps.iter().map(step).collect()
}

fn on_the_host(model: &Model, threads: u32, kv: &str) -> Vec<Likeliest> {
    let config = format!("{ON_THE_HOST}\nmodels.{MODEL_NAME}.kv = \"{kv}\"");
    let mut berth = Berth::start(model, threads, &config);
    let walked = walk(&mut berth, model);
    berth.stop();
    walked
}

/// For each step, in nats.
struct Errors(Vec<f64>);

impl Errors {
    fn between(reference: &[Likeliest], other: &[Likeliest]) -> Self {
        let error = |(reference, other): (&Likeliest, &Likeliest)| {
            let compared = &reference[..TOKENS_COMPARED];
            let find = |token| other.iter().find(|(text, _)| text == token);
            if compared.iter().all(|(token, _)| find(token).is_none()) {
                return UNRELATED;
            }
            // A token that is not listed is at most as likely as the last one that is.
            let last = &other[other.len() - 1];
            let distances = (compared.iter())
                .map(|(token, logprob)| (logprob - find(token).unwrap_or(last).1).abs());
            distances.sum::<f64>() / TOKENS_COMPARED as f64
        };
        Self(reference.iter().zip(other).map(error).collect())
    }

    /// Each group's lower quartile, which a fault raises and a few changed experts do not, and then
    /// the worst of all steps.
    fn figures(&self) -> Vec<f64> {
        let mut rest = &self.0[..];
        let quartile = |group: &[usize]| quantile(rest.split_off(..group.len()).unwrap(), 0.25);
        [&GROUPS.map(quartile)[..], &[quantile(&self.0, 1.0)]].concat()
    }

    /// The most that each figure may be, when these errors are the yardstick.
    fn limits(&self) -> Vec<f64> {
        let typical = LEAST_TYPICAL_LIMIT.max(TOLERANCE * median(&self.0));
        let worst = LEAST_WORST_LIMIT.max(TOLERANCE * quantile(&self.0, 1.0));
        // An unrelated step is wrong whatever the yardstick did.
        [&[typical; GROUPS.len()][..], &[worst.min(UNRELATED / 2.0)]].concat()
    }

    fn within(&self, limits: &[f64]) -> bool {
        let mut pairs = self.figures().into_iter().zip(limits);
        pairs.all(|(figure, limit)| figure <= *limit)
    }
}

fn cells(figures: &[f64]) -> Vec<String> {
    let cell = |figure: &f64| match figure {
        ..UNRELATED => format!("{figure:.4}"),
        _ => "unrelated".into(),
    };
    figures.iter().map(cell).collect()
}

pub fn run(options: &Options, models: &[Model]) -> Result<()> {
    let mut all_right = true;
    for model in models {
        let title = format!("{} layers: error in nats", model.layers);
        let heads = [
            "large batches",
            "single tokens",
            "small batches",
            "worst step",
        ];
        println!("{}", row(&title, heads));
        let reference = on_the_host(model, options.threads(), "f16");
        let yardstick = Errors::between(&reference, &on_the_host(model, options.threads(), "q8_0"));
        let limits = yardstick.limits();
        println!(
            "{}",
            row(
                "CPU, with its KV cache rounded",
                cells(&yardstick.figures())
            )
        );
        println!("{}", row("Limit", cells(&limits)));
        for (label, experts) in [
            ("All on the GPU", Experts::AllOnDevice),
            ("Nearly all on the GPU", Experts::NearlyAll),
            ("Through the cache", Experts::QuarterHot),
        ] {
            match attempt(|| on_the_device(options, model, experts)) {
                Ok(walked) => {
                    let errors = Errors::between(&reference, &walked);
                    let verdict = if errors.within(&limits) {
                        "ok"
                    } else {
                        "WRONG"
                    };
                    println!("{}  {verdict}", row(label, cells(&errors.figures())));
                    all_right &= errors.within(&limits);
                }
                Err(error) => {
                    println!("{label}: FAILED: {error}");
                    all_right = false;
                }
            }
        }
    }
    if !all_right {
        return Err("the device's results were wrong or missing".into());
    }
    Ok(())
}

fn on_the_device(options: &Options, model: &Model, experts: Experts) -> Result<Vec<Likeliest>> {
    let mut running = options.start_berth(model, experts, PIN_ALL)?;
    let walked = walk(&mut running.berth, model);
    let cache = running.berth.status().cache;
    running.berth.stop();
    match cache {
        Some(cache) if cache.hits == 0 || cache.hits == cache.uses || cache.uploads == 0 => {
            Err(format!("the check needs hits, misses and uploads, and had {cache:?}").into())
        }
        _ => Ok(walked),
    }
}

#[cfg(test)]
mod tests {
    use berth_test_models::Spec;

    use super::*;
    use crate::gpu::{shallow, small_shape};

    #[test]
    fn rounding_passes_and_a_skipped_expert_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let walked = |experts_used, kv| {
            let spec = Spec {
                experts_used,
                ..shallow(small_shape)
            };
            on_the_host(&Model::generate(&spec, folder.path()).unwrap(), 1, kv)
        };
        let reference = walked(8, "f16");
        let yardstick = Errors::between(&reference, &walked(8, "q8_0"));
        let limits = yardstick.limits();
        assert!(yardstick.within(&limits));

        let skipping = Errors::between(&reference, &walked(7, "f16"));
        assert!(
            !skipping.within(&limits),
            "{:?} {limits:?}",
            skipping.figures()
        );

        let mut one_step_wrong = reference.clone();
        one_step_wrong[20] = reference[40].clone();
        assert!(!Errors::between(&reference, &one_step_wrong).within(&limits));
    }
}
