//! Anything may happen in any order. [`World`] checks after each event that no card overflows, no lent
//! device is shared, no busy worker is stopped and no more is locked than the cap.

use proptest::prelude::*;
use proptest::sample::Index;

use super::seeded;
use super::world::{World, models};
use crate::{CoreRequest, Event};

const NAMES: [&str; 6] = ["a", "b", "c", "lent1", "lent2", "bad"];

#[derive(Clone, Debug)]
enum Operation {
    Request(Index),
    Load(Index),
    Unload(Index),
    Leave(Index),
    Finish(Index),
    Kill(Index),
    Wedge(Index),
    AwaitReload,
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

fn operation() -> impl Strategy<Value = Operation> {
    let cap = prop_oneof![512..4096u64, 4096..900_000u64];
    let size = prop::sample::select(vec![1000, 4000, 9000, 14_000]);
    prop_oneof![
        8 => any::<Index>().prop_map(Operation::Request),
        1 => any::<Index>().prop_map(Operation::Load),
        1 => any::<Index>().prop_map(Operation::Unload),
        6 => any::<Index>().prop_map(Operation::Leave),
        40 => any::<Index>().prop_map(Operation::Finish),
        1 => any::<Index>().prop_map(Operation::Kill),
        1 => any::<Index>().prop_map(Operation::Wedge),
        1 => Just(Operation::AwaitReload),
        1 => Just(Operation::Probe),
        3 => (1..15u64).prop_map(Operation::Stall),
        1 => (1..3u32).prop_map(Operation::Cards),
        1 => prop::bool::weighted(0.2).prop_map(Operation::LoadsFail),
        1 => prop::bool::weighted(0.2).prop_map(Operation::TokenizersFail),
        2 => (cap, size, any::<bool>(), any::<bool>())
            .prop_map(|(cap, size, frozen, with_c)| Operation::Reconfigure { cap, size, frozen, with_c }),
    ]
}

fn take(world: &mut World, operation: Operation) {
    let name = |index: Index| index.get(&NAMES).to_string();
    let workers: Vec<_> = world.processes.keys().copied().collect();
    match operation {
        Operation::Request(index) => _ = world.ask(CoreRequest::Answer(name(index))),
        Operation::Load(index) => {
            _ = world.ask(CoreRequest::Load {
                model: name(index),
                file: None,
            })
        }
        Operation::Unload(index) => _ = world.ask(CoreRequest::Unload(name(index))),
        Operation::Leave(index) if !world.present.is_empty() => {
            world.leave(*index.get(&world.present))
        }
        Operation::Finish(index) if !world.pending.is_empty() => {
            world.finish(index.index(world.pending.len()))
        }
        Operation::Kill(index) if !workers.is_empty() => world.kill(*index.get(&workers)),
        Operation::Wedge(index) if !workers.is_empty() => world.wedge(*index.get(&workers)),
        Operation::AwaitReload => {
            let models = world.core.pending_models();
            world.ask(CoreRequest::AwaitReload(models));
        }
        Operation::Probe => _ = world.ask(CoreRequest::Probe(vec!["127.0.0.1:1".into()])),
        Operation::Stall(seconds) => world.stall(seconds),
        Operation::Cards(cards) => world.cards = cards,
        Operation::LoadsFail(fail) => world.loads_fail = fail,
        Operation::TokenizersFail(fail) => world.tokenizers_fail = fail,
        Operation::Reconfigure {
            cap,
            size,
            frozen,
            with_c,
        } => _ = world.reconfigure(&config(cap, size, frozen, with_c)),
        Operation::Leave(_) | Operation::Finish(_) | Operation::Kill(_) | Operation::Wedge(_) => {}
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn nobody_starves_and_nothing_leaks(operations in prop::collection::vec(operation(), 0..300)) {
        let mut world = World::new(&config(400_000, 4000, false, true));
        operations.into_iter().for_each(|operation| take(&mut world, operation));

        // Those who have had their reply leave, and so the others must get theirs.
        for _ in 0..2 * NAMES.len() {
            world.pass(11);
            for caller in world.present.clone() {
                if world.replies.contains_key(&caller) {
                    world.leave(caller);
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
            prop_assert!(model.workers.len() <= 1 && !model.serves_old_settings(), "{}", model.name);
        }
    }

    #[test]
    fn a_stop_at_any_point_ends_every_worker(operations in prop::collection::vec(operation(), 0..100)) {
        let mut world = World::new(&config(400_000, 4000, false, true));
        operations.into_iter().for_each(|operation| take(&mut world, operation));
        world.tell(Event::Stop);
        world.pass(30);
        prop_assert!(world.core.is_finished());
        world.free_stuck();
        prop_assert!(world.processes.is_empty());
        prop_assert_eq!(world.core.ledger().workers(), []);
        prop_assert!(world.present.iter().all(|caller| world.replies.contains_key(caller)));
    }
}
