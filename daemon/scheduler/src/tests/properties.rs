//! Any mix of requests, cancels and steps, on each kind of memory. The world checks each step.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::world::{KINDS, Kind, World};
use crate::Token;

#[derive(Clone, Debug)]
enum Event {
    /// A prompt that begins with some of an earlier request's tokens, or with all of them.
    Submit {
        earlier: Index,
        kept: Option<Index>,
        more: Vec<Token>,
        answer: usize,
        choices: u32,
    },
    Cancel(Index),
    Steps(usize),
    ReusePrefixes(bool),
    Tenant(u8),
    Partings(Vec<usize>),
    /// The outputs of so many steps wait for their tokens, while later steps go on.
    Late(usize),
    CatchUp,
}

fn event() -> impl Strategy<Value = Event> {
    let answer = prop_oneof![Just(0), 1..20usize, 100..400usize];
    let submit = (
        any::<(Index, Option<Index>)>(),
        vec(0..3, 1..60),
        answer,
        1..4u32,
    );
    prop_oneof![
        6 => submit.prop_map(|((earlier, kept), more, answer, choices)| {
            Event::Submit { earlier, kept, more, answer, choices }
        }),
        1 => any::<Index>().prop_map(Event::Cancel),
        6 => (1..80usize).prop_map(Event::Steps),
        1 => any::<bool>().prop_map(Event::ReusePrefixes),
        1 => vec(1..150usize, 0..3).prop_map(Event::Partings),
        2 => (0..3u8).prop_map(Event::Tenant),
        2 => (1..4usize).prop_map(Event::Late),
        1 => Just(Event::CatchUp),
    ]
}

fn play(world: &mut World, event: Event) {
    match event {
        Event::Submit {
            earlier,
            kept,
            more,
            answer,
            choices,
        } => {
            let all = Vec::from_iter(world.requests.values().map(|seen| &seen.tokens[..]));
            let earlier = if all.is_empty() {
                &[]
            } else {
                *earlier.get(&all)
            };
            let kept = kept.map_or(earlier.len(), |kept| kept.index(earlier.len() + 1));
            world.submit(&[&earlier[..kept], &more].concat(), answer, choices);
        }
        Event::Cancel(task) => world.cancel(task.index(world.tasks as usize + 1) as u64),
        Event::Steps(count) => (0..count).for_each(|_| drop(world.step())),
        Event::ReusePrefixes(reuse) => world.reuse_prefixes = reuse,
        Event::Tenant(tenant) => world.tenant = tenant.into(),
        Event::Partings(mut partings) => {
            partings.sort_unstable();
            world.partings = partings;
        }
        Event::Late(count) => {
            world.is_late = true;
            (0..count).for_each(|_| drop(world.step()));
            world.is_late = false;
        }
        Event::CatchUp => world.catch_up(),
    }
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_request_ends_and_sees_only_its_own_tokens(
        kind in select(&KINDS[..]),
        (context, parallel, batch) in (64..700u32, 1..12u32, 1..70u32),
        events in vec(event(), 1..40),
    ) {
        let mut world = World::new(kind, context, parallel, batch);
        events.into_iter().for_each(|event| play(&mut world, event));
        world.drain();
    }

    #[test]
    fn conversations_that_each_have_a_sequence_never_read_a_token_twice(
        kind in select(&[Kind::Attention, Kind::Window(6), Kind::Recurrent][..]),
        turns in vec((0..4usize, 1..30usize, 1..30usize), 1..30),
    ) {
        let mut world = World::new(kind, 4096, 4, 32);
        let mut conversations: [Vec<Token>; 4] = Default::default();
        for (index, question, answer) in turns {
            let before = conversations[index].len();
            conversations[index].extend(vec![10 + index as Token; question]);
            let seen = world.answer(&conversations[index], answer);
            // An answer's last token has never run.
            prop_assert_eq!(seen.cached, Some(before.saturating_sub(1)));
            conversations[index] = seen.tokens.clone();
        }
    }
}
