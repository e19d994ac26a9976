//! Anything may happen in any order. [`World`] checks at each step that no card overflows, no lent
//! device is shared, no busy worker is stopped and no more is locked than the cap.

use proptest::prelude::*;
use proptest::sample::Index;

use super::seeded;
use super::world::{World, models};
use crate::{Ask, Event};

const NAMES: [&str; 6] = ["a", "b", "c", "lent1", "lent2", "bad"];

#[derive(Clone, Debug)]
enum Step {
    Request(Index),
    Load(Index),
    Unload(Index),
    Leave(Index),
    Finish(Index),
    Kill(Index),
    Wedge(Index),
    Settle,
    Probe,
    Stall(u64),
    Cards(u32),
    LoadsFail(bool),
    TokenizersFail(bool),
    Reconfigure {
        cap: u64,
        size: u64,
        frozen: bool,
        with_c: bool,
    },
}

fn config(cap: u64, size: u64, frozen: bool, with_c: bool) -> String {
    let mut sizes = vec![
        ("a", size),
        ("b", 5000),
        ("lent1", 100),
        ("lent2", 100),
        ("bad", 0),
    ];
    sizes.extend(with_c.then_some(("c", 3000)));
    let heat = if frozen { "frozen" } else { "adaptive" };
    models(&sizes)
        + &format!(
            "host.pin_cap = \"{cap}K\"
             policies.lent = {{ dense = [\"rpc://127.0.0.1:1\"], heat = \"{heat}\", pin = \"70M\" }}
             models.lent1.policy = \"lent\"
             models.lent2.policy = \"lent\"
             models.b.load = \"at-start\"
             models.a.idle_unload = \"20s\""
        )
}

fn step() -> impl Strategy<Value = Step> {
    let cap = prop_oneof![512..4096u64, 4096..900_000u64];
    let size = prop::sample::select(vec![1000, 4000, 9000, 14_000]);
    prop_oneof![
        8 => any::<Index>().prop_map(Step::Request),
        1 => any::<Index>().prop_map(Step::Load),
        1 => any::<Index>().prop_map(Step::Unload),
        6 => any::<Index>().prop_map(Step::Leave),
        40 => any::<Index>().prop_map(Step::Finish),
        1 => any::<Index>().prop_map(Step::Kill),
        1 => any::<Index>().prop_map(Step::Wedge),
        1 => Just(Step::Settle),
        1 => Just(Step::Probe),
        3 => (1..15u64).prop_map(Step::Stall),
        1 => (1..3u32).prop_map(Step::Cards),
        1 => prop::bool::weighted(0.2).prop_map(Step::LoadsFail),
        1 => prop::bool::weighted(0.2).prop_map(Step::TokenizersFail),
        2 => (cap, size, any::<bool>(), any::<bool>())
            .prop_map(|(cap, size, frozen, with_c)| Step::Reconfigure { cap, size, frozen, with_c }),
    ]
}

fn take(world: &mut World, step: Step) {
    let name = |index: Index| index.get(&NAMES).to_string();
    let workers: Vec<_> = world.processes.keys().copied().collect();
    match step {
        Step::Request(index) => _ = world.ask(Ask::Answer { model: name(index) }),
        Step::Load(index) => {
            _ = world.ask(Ask::Load {
                model: name(index),
                file: None,
            })
        }
        Step::Unload(index) => _ = world.ask(Ask::Unload { model: name(index) }),
        Step::Leave(index) if !world.present.is_empty() => world.leave(*index.get(&world.present)),
        Step::Finish(index) if !world.chores.is_empty() => {
            world.finish(index.index(world.chores.len()))
        }
        Step::Kill(index) if !workers.is_empty() => world.kill(*index.get(&workers)),
        Step::Wedge(index) if !workers.is_empty() => world.wedge(*index.get(&workers)),
        Step::Settle => {
            let models = world.core.unsettled();
            world.ask(Ask::Settle { models });
        }
        Step::Probe => {
            _ = world.ask(Ask::Probe {
                remotes: vec!["127.0.0.1:1".into()],
            })
        }
        Step::Stall(seconds) => world.stall(seconds),
        Step::Cards(cards) => world.cards = cards,
        Step::LoadsFail(fail) => world.loads_fail = fail,
        Step::TokenizersFail(fail) => world.tokenizers_fail = fail,
        Step::Reconfigure {
            cap,
            size,
            frozen,
            with_c,
        } => _ = world.reconfigure(&config(cap, size, frozen, with_c)),
        Step::Leave(_) | Step::Finish(_) | Step::Kill(_) | Step::Wedge(_) => {}
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn nobody_starves_and_nothing_leaks(steps in prop::collection::vec(step(), 0..300)) {
        let mut world = World::new(&config(400_000, 4000, false, true));
        steps.into_iter().for_each(|step| take(&mut world, step));

        // Those who have had their reply leave, and so the others must get theirs.
        for _ in 0..2 * NAMES.len() {
            world.pass(11);
            for ticket in world.present.clone() {
                if world.replies.contains_key(&ticket) {
                    world.leave(ticket);
                }
            }
        }
        prop_assert_eq!(&world.present, &[]);
        world.free_stuck();
        world.settle();
        let locked: u64 = world.processes.values().map(|process| process.locked).sum();
        prop_assert!(locked <= world.core.pin_cap());
        prop_assert_eq!(world.core.status().pin.used, locked);
        prop_assert!(world.core.ledger().workers().iter().eq(world.processes.keys()));

        // With loads that work, one more reload leaves each model one worker with its settings.
        (world.loads_fail, world.tokenizers_fail) = (false, false);
        _ = world.reconfigure(&config(400_000, 1000, false, true));
        world.pass(200);
        for model in world.core.models.values() {
            prop_assert!(model.workers.len() <= 1 && !model.lags(), "{}", model.name);
        }
    }

    #[test]
    fn a_stop_at_any_point_ends_every_worker(steps in prop::collection::vec(step(), 0..100)) {
        let mut world = World::new(&config(400_000, 4000, false, true));
        steps.into_iter().for_each(|step| take(&mut world, step));
        world.tell(Event::Stop);
        world.pass(30);
        prop_assert!(world.core.is_finished());
        world.free_stuck();
        prop_assert!(world.processes.is_empty());
        prop_assert_eq!(world.core.ledger().workers(), []);
        prop_assert!(world.present.iter().all(|ticket| world.replies.contains_key(ticket)));
    }
}
