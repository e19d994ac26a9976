//! Replays Granite's routing under berth's cache policy, LRU, a fixed profile and the optimum.

use std::collections::{BTreeSet, HashMap};

use berth_experts::{CachePool, ExpertCache, Heat};
use berth_ggml::{Batch, Template, Token};
use berth_protocol::HostKernels;
use berth_scheduler::Memory;
use berth_tests::prompts::{ANSWER_LENGTHS, UNSEEN, WARM_UP};
use berth_tests::{GRANITE, real_model};

use crate::rig::{Steps, chat_prompt, kind_of, load, placement, start};

const LAYERS: usize = 24;
const EXPERTS: usize = 32;
const USED: usize = 8;
/// The cache holds one in so many experts.
const PARTS: [usize; 3] = [8, 4, 2];
/// berth's least lead over LRU and over the fixed profile, in points of the hit rate, for each length
/// of the answers and each part. Prompts weigh more beside short answers, and in a prompt's step LRU
/// hits on what it has uploaded for the token before.
const MARGINS: [[(f64, f64); 3]; 2] = [
    [(3.0, 0.5), (-5.5, 1.5), (-0.5, 2.0)],
    [(17.0, 3.0), (4.0, 5.5), (3.5, 6.0)],
];

/// One step's regions: each layer, with its tokens' experts.
type Step = Vec<(usize, Vec<usize>)>;

/// The steps of each answer: those of the warm-up, and those that are measured.
fn record() -> [Vec<Vec<Step>>; 2] {
    let on_host = placement(LAYERS as u32 + 1, Vec::new());
    let mut load = load(&real_model(GRANITE, "Q4_K_M"), &on_host);
    load.spec.kernels = HostKernels::Berth;
    let mut model = start(&load);
    let weights = model.weights().clone();
    let (vocab, template) = (weights.vocab(), Template::new(&weights, None).unwrap());
    model.executor().take_trace();
    let mut answer = |prompt: &&str| {
        let mut tokens = vocab
            .tokenize(&chat_prompt(&template, prompt), true)
            .unwrap();
        let (mut steps, mut fed) = (Vec::new(), 0);
        model.clear(0);
        while steps.len() < ANSWER_LENGTHS[1] {
            let mut batch = Batch::default();
            let places =
                (fed..tokens.len()).map(|at| batch.push(tokens[at], 0, at, at + 1 == tokens.len()));
            let last = places.last().unwrap();
            let logits = model.run(batch, kind_of(last + 1)).logits(last).unwrap();
            let likeliest = logits
                .iter()
                .zip(0 as Token..)
                .max_by(|a, b| a.0.total_cmp(b.0))
                .unwrap()
                .1;
            steps.push(model.executor().take_trace());
            if vocab.ends_answer(likeliest) {
                break;
            }
            fed = tokens.len();
            tokens.push(likeliest);
        }
        steps
    };
    [&WARM_UP[..], &UNSEEN].map(|prompts| prompts.iter().map(&mut answer).collect())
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
    let pool = CachePool {
        slots,
        layers: (0..LAYERS).collect(),
        local_layers: Vec::new(),
    };
    let (mut heat, mut cache) = (
        Heat::new(LAYERS, EXPERTS),
        ExpertCache::new(&[pool], LAYERS, EXPERTS),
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
    let answers = record();
    for (length, margins) in ANSWER_LENGTHS.into_iter().zip(MARGINS) {
        // A shorter answer is the start of a longer one, since the likeliest token is always taken.
        let cut = |answers: &Vec<Vec<Step>>| {
            let steps = answers.iter().flat_map(|steps| steps.iter().take(length));
            steps.cloned().collect()
        };
        println!("answers of {length} tokens");
        compare(&answers.each_ref().map(cut), margins);
    }
}

fn compare(trace: &[Vec<Step>; 2], margins: [(f64, f64); 3]) {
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
    for (part, (over_lru, over_fixed)) in PARTS.into_iter().zip(margins) {
        let slots = LAYERS * EXPERTS / part;
        let tallies @ [ours, lru, fixed, optimum] = [
            berth(trace, slots),
            on_demand(&all, measured_from, slots, |time| time as i64),
            fixed_profile(trace, slots),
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
        let points_above =
            |other: Tally| 100.0 * (ours.hits as f64 - other.hits as f64) / total as f64;
        assert!(points_above(lru) >= over_lru);
        assert!(points_above(fixed) >= over_fixed);
        assert!(ours.hits < optimum.hits);
        assert!(ours.uploads <= 4 * tokens && ours.uploads * 10 < lru.uploads);
    }
}
