//! berth's own host kernels inside the engine. Their arithmetic is tested in their own crate.

use std::path::Path;

use berth_engine::load::Running;
use berth_experts::HostKernels;
use berth_ggml::{Batch, LoadMode, Sampler, SamplerOptions, Template, Token};
use berth_plan::{ContextShape, DevicePlacement, Placement};
use berth_test_models::{Family, Spec, TensorType};
use berth_tests::prompts::{UNSEEN, WARM_UP};
use berth_tests::{GRANITE, real_model};

use crate::rig::{
    Generated, RUNNING, SHAPE, Script, assert_identical, chat_prompt, device, errors, lend,
    placement, with_kernels,
};

#[test]
fn every_family_and_type_agrees_with_the_plain_engine_within_rounding() {
    let (_turn, [lent]) = lend();
    let types = [
        TensorType::Q4_K,
        TensorType::Q6_K,
        TensorType::MXFP4,
        TensorType::Q5_K,
        TensorType::Q8_0,
    ];
    for (family, weights) in Family::WITH_EXPERTS.into_iter().cycle().zip(types) {
        // Every expert is used, since a router would turn a rounding error into another choice.
        let spec = Spec {
            weights,
            experts: 4,
            experts_used: 4,
            layers: 2,
            ..Spec::new(family)
        };
        let (model, script) = (Generated::new(spec), Script::varied());
        let plain = script.run_plain(&model.path);
        let cached = |dense_layers| {
            vec![DevicePlacement {
                dense_layers,
                hot_cache: model.expert_bytes / 2,
                ..device(&lent)
            }]
        };
        for devices in [Vec::new(), cached(0), cached(model.places())] {
            let placement = placement(model.places(), devices);
            let logits = with_kernels(
                HostKernels::Berth,
                &model.path,
                &placement,
                LoadMode::Map,
                RUNNING,
                |_, context, _| script.run(context, || {}),
            );
            let worst = *errors(&logits, &plain, model.spec.vocabulary as usize)
                .last()
                .unwrap();
            println!("{family:?} {weights:?}: {worst:.1e}");
            assert!(
                worst < 0.03 && logits != plain,
                "{family:?} {weights:?}: {worst}"
            );
        }
    }
}

#[test]
fn a_type_without_a_kernel_runs_on_ggmls() {
    let (model, script) = (
        Generated::new(Spec {
            weights: TensorType::F16,
            ..Spec::moe()
        }),
        Script::varied(),
    );
    // Only the experts are on the host, whose attention would be berth's own.
    let (_turn, [lent]) = lend();
    let placement = placement(
        model.places(),
        vec![DevicePlacement {
            dense_layers: model.places(),
            ..device(&lent)
        }],
    );
    let logits = with_kernels(
        HostKernels::Berth,
        &model.path,
        &placement,
        LoadMode::Map,
        RUNNING,
        |_, context, _| script.run(context, || {}),
    );
    assert_identical(&logits, &script.run_plain(&model.path), &placement);
}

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
    with_kernels(
        kernels,
        path,
        &on_host,
        LoadMode::Map,
        Running {
            threads: 2,
            ..RUNNING
        },
        |placed, context, _| {
            let (vocab, template) = (
                placed.model.vocab(),
                Template::new(&placed.model, None).unwrap(),
            );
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
                tokens.iter().enumerate().for_each(|(position, &token)| {
                    _ = batch.push(token, sequence, position, false)
                });
                context.step(batch).unwrap();
            }
            let mut all = Vec::new();
            for step in 0..ANSWER_TOKENS {
                let mut batch = Batch::default();
                (0..).zip(&next).for_each(|(sequence, &(token, position))| {
                    _ = batch.push(token, sequence, position, true)
                });
                context.step(batch).unwrap();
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
        },
    )
}

#[test]
#[ignore = "needs Granite"]
fn granite_is_as_close_to_f16_as_on_ggmls_kernels() {
    let mut answers = Default::default();
    let exact = granite_logprobs(&real_model(GRANITE, "F16"), HostKernels::Ggml, &mut answers);
    let [ggml, berth] = [HostKernels::Ggml, HostKernels::Berth].map(|kernels| {
        let quantised = granite_logprobs(&real_model(GRANITE, "Q4_K_M"), kernels, &mut answers);
        let terms = exact.iter().flatten().zip(quantised.iter().flatten());
        terms
            .map(|(exact, quantised)| f64::from(exact.exp() * (exact - quantised)))
            .sum::<f64>()
            / exact.len() as f64
    });
    println!(
        "mean KL divergence over {} tokens: {berth:.5} on berth's kernels, {ggml:.5} on ggml's",
        exact.len()
    );
    assert!(ggml > 0.0 && berth <= 1.05 * ggml);
}
