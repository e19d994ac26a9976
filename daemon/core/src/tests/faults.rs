//! Workers that die or cannot, and daemons that start again. A card's budget is 10,240 MiB.

use berth_api::ModelState;

use super::world::{World, models};
use crate::{CoreRequest, Event, SavedModel, WorkerReport};

fn saved(world: &World) -> Vec<&str> {
    world.saved.iter().map(|it| it.name.as_str()).collect()
}

fn load(world: &mut World, model: &str, file: Option<&str>) {
    let caller = world.ask(CoreRequest::Load {
        model: model.into(),
        file: file.map(Into::into),
    });
    world.settle();
    world.leave(caller);
}

#[test]
fn a_dead_worker_frees_its_memory_and_comes_back_more_slowly_each_time() {
    let mut world = World::new(&(models(&[("a", 100)]) + "models.a.load = \"manual\""));
    load(&mut world, "a", None);
    for pause in [0, 4, 8, 16, 32, 64, 120, 120] {
        world.kill(world.worker("a"));
        assert_eq!(world.core.status().devices[0].booked, 0);
        if pause > 0 {
            world.pass(pause - 1);
            let reason = world.model("a").reason.unwrap();
            assert_eq!(reason, "a stopped: its worker was killed");
        }
        assert_eq!(saved(&world), ["a"]);
        world.pass(1);
        assert_eq!(world.ready(), ["a"]);
    }
    // A worker that has answered starts the count afresh.
    world.tell(Event::Worker(world.worker("a"), WorkerReport::Answered));
    world.kill(world.worker("a"));
    world.settle();
    assert_eq!(world.ready(), ["a"]);
}

#[test]
fn requests_sit_out_a_short_back_off_and_are_told_of_a_long_one() {
    let mut world = World::new(&models(&[("a", 100)]));
    world.answer("a");
    for pause in [0, 4, 8] {
        world.kill(world.worker("a"));
        let request = world.request("a");
        world.pass(pause);
        assert!(world.is_granted(request));
        world.leave(request);
    }
    world.kill(world.worker("a"));
    let request = world.request("a");
    assert!(
        world
            .rejection(request)
            .contains("was killed\nIt is tried again in")
    );
}

#[test]
fn those_who_wait_for_a_load_outlive_one_death_of_it() {
    let mut world = World::new(&models(&[("a", 100), ("b", 100)]));
    for (model, deaths) in [("a", 1), ("b", 2)] {
        let model = model.into();
        let request = world.ask(CoreRequest::Answer(model));
        for _ in 0..deaths {
            let loading = world.until_spawn();
            world.kill(loading);
        }
        world.settle();
        assert_eq!(world.is_granted(request), deaths == 1);
        assert!(world.replies.contains_key(&request));
    }
}

#[test]
fn a_model_keeps_trying_to_come_back_but_takes_no_room_from_others() {
    let mut world = World::new(&models(&[("a", 8000), ("b", 8000)]));
    world.answer("a");
    world.loads_fail = true;
    world.kill(world.worker("a"));
    world.pass(3600);
    world.loads_fail = false;
    world.pass(120);
    assert_eq!(world.ready(), ["a"]);

    world.loads_fail = true;
    world.kill(world.worker("a"));
    world.pass(1);
    world.loads_fail = false;
    world.answer("b");
    world.pass(3600);
    assert!(world.ready() == ["b"] && saved(&world) == ["b"]);
}

#[test]
fn a_process_that_cannot_be_killed_keeps_its_memory_and_holds_nobody_up() {
    let mut world = World::new(&models(&[("a", 8000), ("small", 100)]));
    let request = world.ask(CoreRequest::Answer("a".into()));
    let stuck = world.until_spawn();
    world.wedge(stuck);
    world.answer("small");
    world.pass(60);
    assert!(world.rejection(request).contains("has not ended"));
    assert_eq!(world.model("a").state, ModelState::Waiting);
    world.kill(stuck);
    world.pass(30);
    assert_eq!(world.ready(), ["a", "small"]);

    world.wedge(world.worker("a"));
    world.tell(Event::Stop);
    world.settle();
    assert!(world.core.is_finished());
}

#[test]
fn what_was_loaded_returns_in_its_order() {
    let config = models(&[("gone", 100), ("idle", 100), ("manual", 100), ("a", 100)])
        + "models.manual.load = \"manual\"\nmodels.idle.idle_unload = \"1s\"";
    let mut world = World::new(&config);
    for model in ["manual", "gone", "idle", "a"] {
        load(&mut world, model, None);
    }
    load(&mut world, "200", Some("/200"));
    world.ask(CoreRequest::Unload("gone".into()));
    world.pass(5);
    world.tell(Event::Stop);
    world.settle();
    assert_eq!(saved(&world), ["manual", "a", "200"]);

    let (mut stored, mut world) = (world.saved, World::new(&config));
    stored.push(SavedModel {
        name: "unknown".into(),
        file: None,
    });
    world.tell(Event::Restore(stored));
    // The newest work first, as when a later survey is the quicker.
    while !world.pending.is_empty() {
        world.finish(world.pending.len() - 1);
    }
    let order: Vec<_> = world.processes.values().map(|it| &it.model).collect();
    assert_eq!(order, ["manual", "a", "200"]);
    assert_eq!(saved(&world), ["manual", "a", "200"]);
}
