//! New settings for loaded models. A card's budget is 10,240 MiB.

use berth_api::ModelState;

use super::world::{MIB, World, models, parse};
use crate::{CallerId, CoreReply, CoreRequest};

const EDIT: &str = "models.a.threads = 1\n";

/// Reconfigures as `ctl reload` does. The caller gets its reply once the changes have applied.
fn reload(world: &mut World, config: &str) -> CallerId {
    let models = world.reconfigure(config).unwrap().pending_models;
    world.ask(CoreRequest::AwaitReload(models))
}

#[track_caller]
fn outcomes(world: &World, caller: CallerId) -> Vec<Result<&str, &str>> {
    let Ok(CoreReply::Reloaded(outcomes)) = &world.replies[&caller] else {
        panic!("{:?}", world.replies[&caller]);
    };
    let outcomes = outcomes.iter();
    outcomes
        .map(|it| it.as_deref().map_err(String::as_str))
        .collect()
}

#[test]
fn the_old_worker_serves_until_the_new_one_beside_it_is_ready() {
    let config = models(&[("a", 100), ("b", 100)]);
    let mut world = World::new(&config);
    world.answer("b");
    let (running, old, other) = (world.request("a"), world.worker("a"), world.worker("b"));
    let reload = reload(&mut world, &(config + EDIT));
    let new = world.until_spawn();
    let during = world.ask(CoreRequest::Answer("a".into()));
    assert_eq!(world.replies[&during], Ok(CoreReply::Granted(old)));
    assert!(!world.replies.contains_key(&reload));

    world.settle();
    let after = world.request("a");
    assert_eq!(world.replies[&after], Ok(CoreReply::Granted(new)));
    assert_eq!(
        outcomes(&world, reload),
        [Ok("a is ready. Its old worker is finishing its requests.")]
    );
    assert_eq!(world.model("a").active, 3);
    world.leave(running);
    world.leave(during);
    world.settle();
    assert_eq!((world.worker("a"), world.worker("b")), (new, other));
}

#[test]
fn without_room_the_old_worker_drains_at_once_and_others_stay() {
    let config = models(&[("a", 5000), ("b", 3000)]);
    let mut world = World::new(&config);
    world.answer("b");
    let (running, old, other) = (world.request("a"), world.worker("a"), world.worker("b"));
    let reload = reload(&mut world, &(config + EDIT));
    world.settle();
    assert_eq!(world.model("a").state, ModelState::Draining);
    let waiting = world.request("a");
    world.pass(600);
    assert!(!world.replies.contains_key(&waiting) && !world.replies.contains_key(&reload));
    assert_eq!(world.saved.len(), 2);
    world.leave(running);
    world.settle();
    assert!(world.is_granted(waiting));
    assert_eq!(outcomes(&world, reload), [Ok("a is ready.")]);
    assert!(world.worker("a") != old && world.worker("b") == other);
}

#[test]
fn a_new_worker_that_fails_leaves_the_old_one_serving_until_the_next_reload() {
    let config = models(&[("a", 100)]);
    let mut world = World::new(&config);
    world.answer("a");
    let (old, edited) = (world.worker("a"), config + EDIT);
    world.loads_fail = true;
    let failed = reload(&mut world, &edited);
    world.pass(600);
    let told = "a cannot load: its worker gave up\na goes on with its earlier settings.";
    assert_eq!(outcomes(&world, failed), [Err(told)]);
    world.answer("a");
    assert_eq!((world.worker("a"), world.spawned), (old, 2));
    assert!(world.model("a").reason.unwrap().contains("gave up"));

    world.loads_fail = false;
    let again = reload(&mut world, &edited);
    world.settle();
    assert_eq!(outcomes(&world, again), [Ok("a is ready.")]);
    assert!(world.worker("a") != old && world.model("a").reason.is_none());
}

#[test]
fn a_later_edit_overtakes_a_load_and_an_undone_one_keeps_the_old_worker() {
    let config = models(&[("a", 100)]);
    let mut world = World::new(&config);
    world.answer("a");
    let old = world.worker("a");
    let first = reload(&mut world, &(config.clone() + EDIT));
    world.until_spawn();
    world
        .reconfigure(&(config.clone() + "models.a.threads = 2"))
        .unwrap();
    world.until_spawn();
    world.reconfigure(&config).unwrap();
    world.settle();
    assert_eq!((world.worker("a"), world.spawned), (old, 3));
    assert_eq!(outcomes(&world, first), [Ok("a is ready.")]);
}

#[test]
fn an_old_worker_never_gets_the_defaults_of_another_file() {
    let config = |mib, top_k| models(&[("a", mib)]) + &format!("models.a.top_k = {top_k}");
    let mut world = World::new(&config(100, 1));
    world.answer("a");
    let old = world.worker("a");
    world.reconfigure(&config(100, 2)).unwrap();
    world.reconfigure(&config(200, 3)).unwrap();
    let workers = [old, world.until_spawn()];
    let top_k = |worker| world.core.request_defaults(worker).unwrap().sampling.top_k;
    assert_eq!(workers.map(top_k), [Some(2), Some(3)]);
}

#[test]
fn a_model_whose_worker_has_just_died_counts_as_loaded() {
    let config = models(&[("a", 100)]);
    let mut world = World::new(&config);
    world.answer("a");
    world.kill(world.worker("a"));
    let edited = config + EDIT;
    let affected = world.core.affected_by(&parse(&edited));
    assert_eq!(affected.len(), 1);
    let reload = reload(&mut world, &edited);
    world.settle();
    assert_eq!(outcomes(&world, reload), [Ok("a is ready.")]);
}

#[test]
fn two_workers_of_one_model_share_its_pin_limit() {
    let config = models(&[("a", 100)]) + "policies.p.pin = \"50M\"\nmodels.a.policy = \"p\"\n";
    let mut world = World::new(&config);
    let running = world.request("a");
    world.reconfigure(&(config + EDIT)).unwrap();
    let locked = |world: &World| world.processes.values().map(|it| it.locked).sum::<u64>();
    while !world.pending.is_empty() {
        world.finish(0);
        assert!(locked(&world) <= 50 * MIB);
    }
    assert_eq!(world.workers("a").len(), 2);
    world.leave(running);
    world.settle();
    assert_eq!((world.workers("a").len(), locked(&world)), (1, 50 * MIB));
}

#[test]
fn a_reload_waits_for_removals_first_loads_and_pins() {
    let mut world = World::new(&models(&[("a", 100), ("b", 100)]));
    world.answer("b");
    let running = world.request("a");
    let config = models(&[("b", 100), ("c", 100)]) + "models.c.load = \"at-start\"\n";
    let swap = reload(&mut world, &config);
    world.settle();
    assert!(!world.replies.contains_key(&swap));
    world.leave(running);
    world.settle();
    assert_eq!(
        outcomes(&world, swap),
        [Ok("c is ready."), Ok("a is unloaded.")]
    );

    let lower = reload(&mut world, &(config + "host.pin_cap = \"10M\""));
    assert!(!world.replies.contains_key(&lower));
    while !world.replies.contains_key(&lower) {
        world.finish(0);
    }
    assert_eq!(world.core.status().pin.used, 10 * MIB);
}

#[test]
fn a_new_worker_that_fails_after_the_old_one_has_drained_leads_back_to_the_old_settings() {
    let config = models(&[("a", 6000)]);
    let mut world = World::new(&config);
    world.answer("a");
    let (old, failed) = (
        world.worker("a"),
        reload(&mut world, &(config.clone() + EDIT)),
    );
    let new = world.until_spawn();
    assert!(!world.processes.contains_key(&old));
    let waiting = world.ask(CoreRequest::Answer("a".into()));
    world.kill(new);
    // A load that crashes is tried once more.
    let second = world.until_spawn();
    world.kill(second);
    world.settle();
    assert!(world.is_granted(waiting));
    assert!(
        outcomes(&world, failed)[0]
            .unwrap_err()
            .contains("earlier settings")
    );
    assert!(
        world
            .model("a")
            .reason
            .unwrap()
            .contains("earlier settings")
    );

    world.leave(waiting);
    let again = reload(&mut world, &(config + EDIT));
    world.settle();
    assert_eq!(outcomes(&world, again), [Ok("a is ready.")]);
    assert_eq!(world.model("a").reason, None);
}
