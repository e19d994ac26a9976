//! Replays Granite's routing under berth's cache policy, LRU, a fixed profile and the optimum.

use std::collections::{BTreeSet, HashMap};

use berth_experts::{Cache, Heat, HostKernels, Pool};
use berth_ggml::{Batch, LoadMode, Template, Token};
use berth_tests::prompts::{UNSEEN, WARM_UP};
use berth_tests::{GRANITE, real_model};

use crate::rig::{RUNNING, chat_prompt, placement, with_kernels};

const LAYERS: usize = 24;
const EXPERTS: usize = 32;
const USED: usize = 8;
const ANSWER_TOKENS: usize = 256;

/// One step's regions: each layer, with its tokens' experts.
type Step = Vec<(usize, Vec<usize>)>;

/// The steps of the warm-up, and those that are measured.
fn record() -> [Vec<Step>; 2] {
    let (path, on_host) = (
        real_model(GRANITE, "Q4_K_M"),
        placement(LAYERS as u32 + 1, Vec::new()),
    );
    with_kernels(
        HostKernels::Berth,
        &path,
        &on_host,
        LoadMode::Map,
        RUNNING,
        |placed, context, executor| {
            let (vocab, template) = (
                placed.model.vocab(),
                Template::new(&placed.model, None).unwrap(),
            );
            executor.take_trace();
            [&WARM_UP[..], &UNSEEN].map(|prompts| {
                let mut steps = Vec::new();
                for prompt in prompts {
                    let (mut tokens, mut fed) = (
                        vocab
                            .tokenize(&chat_prompt(&template, prompt), true)
                            .unwrap(),
                        0,
                    );
                    context.truncate(0, 0);
                    for _ in 0..ANSWER_TOKENS {
                        let mut batch = Batch::default();
                        let last = (fed..tokens.len())
                            .map(|at| batch.push(tokens[at], 0, at, at + 1 == tokens.len()))
                            .last()
                            .unwrap();
                        context.step(batch).unwrap();
                        steps.push(executor.take_trace());
                        let likeliest = context
                            .logits(last)
                            .unwrap()
                            .iter()
                            .zip(0 as Token..)
                            .max_by(|a, b| a.0.total_cmp(b.0))
                            .unwrap()
                            .1;
                        if vocab.ends_answer(likeliest) {
                            break;
                        }
                        fed = tokens.len();
                        tokens.push(likeliest);
                    }
                }
                steps
            })
        },
    )
}

fn uses(steps: &[Step]) -> impl Iterator<Item = usize> {
    steps
        .iter()
        .flatten()
        .flat_map(|(layer, ids)| ids.iter().map(move |id| layer * EXPERTS + id))
}

/// Over the measured steps.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    hits: usize,
    uploads: usize,
}

/// An upload starts after one step and is in use after the next, as when it is as slow as a token.
fn berth([warm_up, measured]: &[Vec<Step>; 2], slots: usize) -> Tally {
    let pool = Pool {
        slots,
        layers: (0..LAYERS).collect(),
        home_layers: Vec::new(),
    };
    let (mut heat, mut cache) = (
        Heat::new(LAYERS, EXPERTS),
        Cache::new(&[pool], LAYERS, EXPERTS),
    );
    cache
        .fill(&heat.scores())
        .into_iter()
        .for_each(|upload| cache.finish(upload, true));
    let mut under_way = Vec::new();
    let mut replay = |steps: &[Step]| {
        let mut tally = Tally::default();
        for step in steps.chunks(1) {
            tally.hits += uses(step)
                .filter(|&expert| cache.find(expert).is_some())
                .count();
            step[0]
                .iter()
                .for_each(|(layer, ids)| heat.record(*layer, ids, USED));
            under_way
                .drain(..)
                .for_each(|upload| cache.finish(upload, true));
            under_way = cache.replace(&heat.scores(), uses(step).count() as u64);
            tally.uploads += under_way.len();
        }
        tally
    };
    replay(warm_up);
    replay(measured)
}

fn fixed_profile([warm_up, measured]: &[Vec<Step>; 2], slots: usize) -> Tally {
    let mut counts: Vec<(usize, usize)> = (0..LAYERS * EXPERTS).map(|expert| (0, expert)).collect();
    uses(warm_up).for_each(|expert| counts[expert].0 += 1);
    counts.sort();
    let held: BTreeSet<usize> = counts
        .iter()
        .rev()
        .take(slots)
        .map(|&(_, expert)| expert)
        .collect();
    Tally {
        hits: uses(measured)
            .filter(|expert| held.contains(expert))
            .count(),
        uploads: 0,
    }
}

/// A cache that uploads at once on a miss, and keeps the experts whose last use has the highest
/// `worth`. A missed expert of less worth than all that it holds stays out.
fn on_demand(
    all: &[usize],
    measured_from: usize,
    slots: usize,
    worth: impl Fn(usize) -> i64,
) -> Tally {
    let (mut held, mut worths, mut tally) = (BTreeSet::new(), HashMap::new(), Tally::default());
    for (time, &expert) in all.iter().enumerate() {
        let hit = worths
            .insert(expert, worth(time))
            .is_some_and(|old| held.remove(&(old, expert)));
        held.insert((worth(time), expert));
        let evicted = (held.len() > slots).then(|| held.pop_first()).flatten();
        if time >= measured_from {
            tally.hits += usize::from(hit);
            tally.uploads +=
                usize::from(!hit && evicted.is_none_or(|(_, evicted)| evicted != expert));
        }
    }
    tally
}

#[test]
#[ignore = "needs Granite"]
fn granite_trace_ranks_the_policies() {
    let trace = record();
    let all: Vec<usize> = trace.iter().flat_map(|steps| uses(steps)).collect();
    let measured_from = uses(&trace[0]).count();
    let total = all.len() - measured_from;
    let tokens: usize = trace[1].iter().map(|step| step[0].1.len() / USED).sum();
    let (mut next_use, mut seen) = (vec![0; all.len()], HashMap::new());
    for (time, expert) in all.iter().enumerate().rev() {
        next_use[time] = seen.insert(expert, time).unwrap_or(all.len()) as i64;
    }

    println!(
        "{tokens} tokens: hit rate (uploads a token)\nheld | berth | LRU | fixed profile | optimum"
    );
    for part in [8, 4, 2] {
        let slots = LAYERS * EXPERTS / part;
        let tallies @ [ours, lru, fixed, optimum] = [
            berth(&trace, slots),
            on_demand(&all, measured_from, slots, |time| time as i64),
            fixed_profile(&trace, slots),
            on_demand(&all, measured_from, slots, |time| -next_use[time]),
        ];
        let cell = |tally: Tally| {
            format!(
                "{:.1}% ({:.1})",
                100.0 * tally.hits as f64 / total as f64,
                tally.uploads as f64 / tokens as f64
            )
        };
        println!("1/{part} | {}", tallies.map(cell).join(" | "));
        assert!(
            ours.hits > fixed.hits
                && ours.hits < optimum.hits
                && ours.uploads <= 4 * tokens
                && ours.uploads * 10 < lru.uploads
        );
        assert!(part != 2 || ours.hits * 100 >= total * 75);
    }
}
