//! Loading, unloading and stopping.

use berth_api::{ModelState, Rejection};

use super::world::{MIB, World, models};
use crate::{CoreReply, CoreRequest, Event};

fn one_model(settings: &str) -> String {
    models(&[("a", 100)]) + settings
}

fn load(model: &str) -> CoreRequest {
    CoreRequest::Load {
        model: model.into(),
        file: None,
    }
}

#[test]
fn each_load_mode_loads_when_it_says() {
    let config = models(&[("early", 100), ("lazy", 100), ("manual", 100)]);
    let mut world =
        World::new(&(config + "models.early.load = \"at-start\"\nmodels.manual.load = \"manual\""));
    world.settle();
    assert_eq!(world.ready(), ["early"]);
    let refused = world.request("manual");
    assert!(world.rejection(refused).contains("ctl load manual"));
    world.ask(load("manual"));
    world.answer("manual");
    world.answer("lazy");
    assert_eq!(world.spawned, 3);
}

#[test]
fn idle_time_counts_from_the_last_request() {
    let mut world = World::new(&one_model("models.a.idle_unload = \"1m\""));
    let long = world.request("a");
    world.pass(600);
    world.leave(long);
    world.pass(59);
    assert_eq!(world.ready(), ["a"]);
    world.pass(1);
    assert_eq!(world.model("a").state, ModelState::Unloaded);
}

#[test]
fn failed_loads_back_off_unless_the_file_changes_or_an_operator_insists() {
    let mut world = World::new(&one_model(""));
    world.loads_fail = true;
    for _ in 0..15 {
        let request = world.request("a");
        assert!(
            world
                .rejection(request)
                .starts_with("a cannot load: its worker gave up")
        );
        world.pass(1);
    }
    // At 0, 2, 6 and 14 seconds.
    assert_eq!(
        (world.spawned, world.model("a").state),
        (4, ModelState::Failed)
    );
    world.ask(load("a"));
    world.settle();
    assert_eq!(world.spawned, 5);
    (world.stamp, world.loads_fail) = (1, false);
    world.answer("a");
}

#[test]
fn the_queue_is_bounded() {
    let mut world = World::new(&one_model("limits.queue = 2"));
    let [first, _, third] = [(); 3].map(|()| world.request("a"));
    assert!(matches!(
        world.replies[&third],
        Err(Rejection::QueueFull { .. })
    ));
    world.leave(first);
    world.answer("a");
}

#[test]
fn an_unload_is_done_only_when_the_worker_is_reaped() {
    let mut world = World::new(&one_model(""));
    let request = world.request("a");
    let unload = world.ask(CoreRequest::Unload("a".into()));
    world.pass(60);
    world.leave(request);
    assert!(!world.replies.contains_key(&unload) && world.core.status().devices[0].booked > 0);
    world.settle();
    assert_eq!(world.replies[&unload], Ok(CoreReply::Done));
}

#[test]
fn leases_follow_the_cap_and_the_models_in_place() {
    let config = |cap| models(&[("a", 100), ("b", 100)]) + &format!("host.pin_cap = \"{cap}\"");
    let mut world = World::new(&config("400M"));
    let pinned = |world: &World| ["a", "b"].map(|name| world.model(name).pinned / MIB);
    world.answer("a");
    assert_eq!(pinned(&world), [300, 0]);
    world.answer("b");
    assert_eq!(pinned(&world), [200, 200]);
    world.reconfigure(&config("100M")).unwrap();
    world.settle();
    assert_eq!(pinned(&world), [50, 50]);

    let too_low = world.reconfigure(&config("1M"));
    assert!(
        too_low
            .unwrap_err()
            .to_string()
            .contains("b needs 1.0 MiB of pinned memory")
    );
    world.ask(CoreRequest::Unload("a".into()));
    world.settle();
    assert_eq!((pinned(&world), world.spawned), ([0, 100], 2));
    assert_eq!(world.core.status().pin.peak, 400 * MIB);
}

#[test]
fn a_worker_that_keeps_its_pinned_memory_is_killed() {
    let mut world = World::new(&one_model(""));
    world.answer("a");
    world
        .reconfigure(&one_model("host.pin_cap = \"10M\""))
        .unwrap();
    world.stall(120);
    world.settle();
    assert_eq!((world.spawned, world.core.status().pin.used), (2, 10 * MIB));
}

#[test]
fn stopping_refuses_the_queue_and_gives_running_requests_their_time() {
    let mut world = World::new(&models(&[("a", 8000), ("b", 8000)]));
    let (_running, queued) = (world.request("a"), world.request("b"));
    world.tell(Event::Stop);
    assert_eq!(world.replies[&queued], Err(Rejection::Stopping));
    world.pass(29);
    assert!(!world.core.is_finished());
    world.pass(1);
    assert!(world.core.is_finished());
}
