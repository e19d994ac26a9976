//! Who gets room, and who has to leave for it. A card's budget is 10,240 MiB.

use berth_api::ModelState;

use super::world::{GIB, MIB, PendingWork, World, models};
use crate::CoreRequest;

const ON_THE_CARD: &str = "policies.card.dense = [\"cuda:0\"]\n";

#[test]
fn idle_models_go_least_recently_used_first_until_the_bytes_fit() {
    let mut world = World::new(&models(&[
        ("a", 2000),
        ("b", 2000),
        ("c", 2000),
        ("big", 7000),
    ]));
    for model in ["a", "b", "c", "a"] {
        world.answer(model);
    }
    assert_eq!(world.ready(), ["a", "b", "c"]);
    world.answer("big");
    assert_eq!(world.ready(), ["a", "big"]);
}

#[test]
fn a_model_whose_going_would_not_help_stays() {
    let mut world = World::new(&models(&[("small", 500), ("large", 8000), ("new", 6000)]));
    for model in ["small", "large", "new"] {
        world.answer(model);
    }
    assert_eq!(world.ready(), ["new", "small"]);
}

#[test]
fn a_tokenizer_is_checked_once_and_only_before_an_eviction() {
    let mut world = World::new(&models(&[("a", 4000), ("b", 4000), ("big", 8000)]));
    world.answer("a");
    world.answer("b");
    assert_eq!(world.tokenizer_checks, 0);

    world.tokenizers_fail = true;
    let caller = world.request("big");
    assert_eq!(
        world.rejection(caller),
        "big cannot load: its tokenizer is unknown"
    );
    assert_eq!(world.ready(), ["a", "b"]);

    (world.tokenizers_fail, world.stamp, world.tokenizer_checks) = (false, 1, 0);
    for model in ["big", "a", "big", "a"] {
        world.answer(model);
        assert_eq!(world.ready(), [model]);
    }
    assert_eq!(world.tokenizer_checks, 2);
}

#[test]
fn a_probe_runs_beside_the_survey_and_again_if_memory_is_freed_meanwhile() {
    let mut world = World::new(&models(&[("a", 4000), ("b", 4000)]));
    world.settle();
    for (model, probes) in [("a", 1), ("b", 2)] {
        world.probes = 0;
        let caller = world.ask(CoreRequest::Answer(model.into()));
        assert!(matches!(
            world.pending.make_contiguous(),
            [PendingWork::Survey(..), PendingWork::Probe(_)]
        ));
        world.finish(1);
        if model == "b" {
            world.leave(world.present[0]);
            world.ask(CoreRequest::Unload("a".into()));
            world.finish(1);
        }
        world.settle();
        assert_eq!((world.is_granted(caller), world.probes), (true, probes));
    }
}

#[test]
fn a_second_card_is_used_before_anything_is_evicted() {
    let mut world = World::new(&models(&[("a", 8000), ("b", 8000)]));
    world.cards = 2;
    world.answer("a");
    world.answer("b");
    assert_eq!(world.ready(), ["a", "b"]);
    assert!(world.model("b").plan.unwrap().host.layers.is_empty());
}

#[test]
fn a_busy_model_drains_after_a_bounded_wait_and_then_gets_its_turn_again() {
    let mut world = World::new(&models(&[("a", 8000), ("b", 8000)]));
    let (first, other) = (world.request("a"), world.request("b"));
    world.pass(9);
    let second = world.request("a");
    world.leave(first);
    assert!(world.is_granted(second));
    assert_eq!(
        world.model("b").reason.unwrap(),
        "b is waiting for the room of a"
    );

    world.pass(1);
    let third = world.request("a");
    world.pass(600);
    assert_eq!(world.model("a").state, ModelState::Draining);
    assert!(!world.is_granted(other) && !world.is_granted(third));

    world.leave(second);
    world.settle();
    assert!(world.is_granted(other) && !world.is_granted(third));
    world.leave(other);
    world.settle();
    assert!(world.is_granted(third));
}

#[test]
fn nothing_is_evicted_for_a_caller_who_has_left() {
    let mut world = World::new(&models(&[("idle", 4000), ("busy", 4000), ("big", 9000)]));
    world.answer("idle");
    world.request("busy");
    let impatient = world.request("big");
    world.pass(5);
    world.leave(impatient);
    world.pass(60);
    assert_eq!(world.ready(), ["busy", "idle"]);
}

#[test]
fn nothing_is_evicted_for_a_bad_file_or_a_model_that_can_never_fit() {
    let config = models(&[("good", 8000), ("bad", 0), ("huge", 20_000)]);
    let mut world = World::new(&format!(
        "{config}{ON_THE_CARD}models.huge.policy = \"card\""
    ));
    world.answer("good");
    let (bad, huge) = (world.request("bad"), world.request("huge"));
    assert_eq!(world.rejection(bad), "bad cannot load: the file is empty");
    assert!(
        world
            .rejection(huge)
            .contains("device \"cuda:0\" needs 19.5 GiB and has 10.0 GiB")
    );
    assert_eq!(world.ready(), ["good"]);
}

#[test]
fn the_drivers_memory_of_a_model_that_would_go_is_not_held_against_a_newcomer() {
    let config = models(&[("a", 1000), ("snug", 10_200)]);
    let mut world = World::new(&format!(
        "{config}{ON_THE_CARD}models.snug.policy = \"card\""
    ));
    world.answer("a");
    world.answer("snug");
    assert_eq!(world.ready(), ["snug"]);
}

#[test]
fn memory_that_other_programs_take_counts() {
    for budget in ["", "devices.\"cuda:0\".budget = \"9GiB\""] {
        let mut world = World::new(&(models(&[("a", 3000), ("b", 3000)]) + budget));
        world.answer("a");
        world.taken = 5 * GIB;
        world.answer("b");
        assert_eq!(world.ready(), ["b"]);
        assert_eq!(world.core.status().devices[0].budget, 5 * GIB);
    }
}

#[test]
fn measured_bytes_replace_planned_ones_and_a_plan_that_fails_its_check_is_made_again() {
    let mut world = World::new(&models(&[("a", 10_000)]));
    world.surplus = 10;
    world.answer("a");
    let plan = world.model("a").plan.unwrap();
    assert_eq!(
        (plan.devices[0].weights, plan.host.weights),
        (9 * 1100 * MIB, 1100 * MIB)
    );
    assert_eq!(world.core.status().devices[0].booked, plan.devices[0].total);
    assert_eq!(world.spawned, 1);
}

#[test]
fn a_lent_device_serves_one_model_at_a_time() {
    let config = models(&[("a", 100), ("b", 100)]);
    let policy = "policies.p.dense = [\"rpc://127.0.0.1:1\"]\nmodels.a.policy = \"p\"\nmodels.b.policy = \"p\"";
    let mut world = World::new(&(config + policy));
    world.answer("a");
    world.answer("b");
    assert_eq!(world.ready(), ["b"]);
}

#[test]
fn a_model_waits_for_a_missing_device_and_holds_nobody_up() {
    let config = models(&[("a", 100), ("b", 100)]);
    let mut world = World::new(&format!("{config}{ON_THE_CARD}models.a.policy = \"card\""));
    world.cards = 0;
    let early = world.request("a");
    assert_eq!(world.model("a").state, ModelState::Waiting);
    world.answer("b");
    world.pass(3600);
    assert!(world.rejection(early).contains("cuda:0 was not found"));
    world.cards = 1;
    world.pass(30);
    assert_eq!(world.ready(), ["a", "b"]);
}

#[test]
fn a_card_that_disappears_does_not_send_models_to_the_host_unannounced() {
    let config = models(&[("a", 100), ("b", 100)]);
    let mut world = World::new(&config);
    world.answer("a");
    world.cards = 0;
    let request = world.request("b");
    assert!(
        world
            .model("b")
            .reason
            .unwrap()
            .contains("cuda:0 (a card) has disappeared")
    );
    world.reconfigure(&config).unwrap();
    world.settle();
    assert!(world.is_granted(request));
}

#[test]
fn a_minimum_lease_that_cannot_be_met_fails_the_load() {
    for (limit, setting) in [
        ("host.pin_cap = \"512K\"", "`pin_cap`"),
        (
            "policies.p.pin = \"512K\"\nmodels.a.policy = \"p\"",
            "policy's `pin`",
        ),
    ] {
        let mut world = World::new(&(models(&[("a", 100)]) + limit));
        let request = world.request("a");
        let rejection = world.rejection(request);
        assert!(
            rejection.contains("needs 1.0 MiB of pinned memory") && rejection.contains(setting),
            "{rejection}"
        );
        assert_eq!(
            (world.spawned, world.model("a").state),
            (0, ModelState::Failed)
        );
    }
}
