//! berth's kernels cost a real model no more accuracy than ggml's.

use std::env;
use std::path::Path;

use berth_ggml::{Batch, Sampler, SamplerOptions, Template, Token};
use berth_plan::{ContextShape, Placement};
use berth_protocol::HostKernels;
use berth_scheduler::StepKind;
use berth_tests::prompts::{UNSEEN, WARM_UP};
use berth_tests::{GRANITE, I_QUANTS, Types, real_model, real_model_in};

use crate::rig::{SHAPE, Steps, chat_prompt, load, placement, start};

const ANSWER_TOKENS: usize = 128;

/// Granite's log-probabilities at each token of an answer to each prompt. `answers` are written
/// by sampling if they are empty, and else followed.
fn granite_logprobs(
    path: &Path,
    kernels: HostKernels,
    answers: &mut [Vec<Token>; 8],
) -> Vec<Vec<f32>> {
    let on_host = Placement {
        shape: ContextShape {
            context: 2048,
            ..SHAPE
        },
        ..placement(25, Vec::new())
    };
    let mut load = load(path, &on_host);
    (load.spec.kernels, load.spec.threads) = (kernels, Some(2));
    let mut model = start(&load);
    let weights = model.weights().clone();
    let (vocab, template) = (weights.vocab(), Template::new(&weights, None).unwrap());
    let mut sampler = Sampler::new(
        vocab,
        SamplerOptions {
            temperature: 1.0,
            top_k: 40,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 1,
            logit_bias: (0..vocab.size() as Token)
                .filter(|&token| vocab.ends_answer(token))
                .map(|token| (token, -100.0))
                .collect(),
            longest_answer: 1,
        },
    );
    // Each sequence's next token and its position.
    let mut next = Vec::new();
    for (sequence, prompt) in (0..).zip(WARM_UP.iter().chain(&UNSEEN)) {
        let (mut tokens, mut batch) = (
            vocab
                .tokenize(&chat_prompt(&template, prompt), true)
                .unwrap(),
            Batch::default(),
        );
        next.push((tokens.pop().unwrap(), tokens.len()));
        tokens
            .iter()
            .enumerate()
            .for_each(|(position, &token)| _ = batch.push(token, sequence, position, false));
        model.run(batch, StepKind::Prefill);
    }
    let mut all = Vec::new();
    for step in 0..ANSWER_TOKENS {
        let mut batch = Batch::default();
        (0..).zip(&next).for_each(|(sequence, &(token, position))| {
            _ = batch.push(token, sequence, position, true)
        });
        let context = model.run(batch, StepKind::Decode);
        for (index, (answer, next)) in answers.iter_mut().zip(&mut next).enumerate() {
            let logits = context.logits(index).unwrap();
            if answer.len() == step {
                answer.push(sampler.pick(logits).unwrap());
            }
            *next = (answer[step], next.1 + 1);
            let total = logits
                .iter()
                .map(|&logit| f64::from(logit).exp())
                .sum::<f64>()
                .ln() as f32;
            all.push(logits.iter().map(|logit| logit - total).collect());
        }
    }
    all
}

/// `BERTH_TEST_TYPES` may list other types, with commas between them.
#[test]
#[ignore = "needs Granite"]
fn granite_is_as_close_to_f16_as_on_ggmls_kernels() {
    let chosen = env::var("BERTH_TEST_TYPES")
        .ok()
        .filter(|list| !list.is_empty());
    let list = chosen.unwrap_or_else(|| [Types::USUAL, "Q4_0", I_QUANTS].join(","));
    let mut answers = Default::default();
    let exact = granite_logprobs(&real_model(GRANITE, "F16"), HostKernels::Ggml, &mut answers);
    let mut worse = Vec::new();
    for types in list.split(',') {
        let path = real_model_in(GRANITE, types);
        let [ggml, berth] = [HostKernels::Ggml, HostKernels::Berth].map(|kernels| {
            let quantised = granite_logprobs(&path, kernels, &mut answers);
            let terms = exact.iter().flatten().zip(quantised.iter().flatten());
            terms
                .map(|(exact, quantised)| f64::from(exact.exp() * (exact - quantised)))
                .sum::<f64>()
                / exact.len() as f64
        });
        println!(
            "{types}: mean KL divergence over {} tokens: {berth:.5} on berth's kernels, {ggml:.5} on ggml's",
            exact.len()
        );
        let is_close = ggml > 0.0 && berth <= 1.05 * ggml;
        worse.extend((!is_close).then_some(types));
    }
    assert!(worse.is_empty(), "{worse:?}");
}
