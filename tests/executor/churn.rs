//! The cache while it moves, when it is frozen, and across a restart.

use std::sync::mpsc;
use std::time::Duration;

use berth_experts::PinControl;
use berth_plan::{DevicePlacement, MIN_STAGING, Placement};
use berth_protocol::{LiveSettings, WorkerEvent};
use berth_test_models::Spec;
use berth_tests::Lent;
use berth_worker::load::LoadedModel;

use crate::rig::{Generated, Script, assert_identical, device, lend, load, placement, start};

fn model(skew: f32) -> Generated {
    Generated::new(Spec {
        experts: 32,
        experts_used: 4,
        ffn: 64,
        skew,
        ..Spec::moe()
    })
}

/// Two unequal caches that together hold three eighths of the experts.
fn cached(model: &Generated, lent: &[Lent; 2], dense_layers: u32) -> Placement {
    let devices = vec![
        DevicePlacement {
            dense_layers,
            hot_cache: model.expert_bytes / 4,
            ..device(&lent[0])
        },
        DevicePlacement {
            hot_cache: model.expert_bytes / 8,
            ..device(&lent[1])
        },
    ];
    placement(model.places(), devices)
}

/// Requests that come and go while others decode.
fn concurrent_requests() -> Script {
    Script(
        (0..150)
            .map(|step| {
                if step % 25 == 0 {
                    (4..5, 20, true)
                } else {
                    (0..1 + step % 4, 1, true)
                }
            })
            .collect(),
    )
}

#[test]
fn logits_stay_exact_while_experts_come_and_go() {
    let (_turn, lent) = lend();
    let (model, script) = (model(0.0), concurrent_requests());
    let plain = script.run_plain(&model.path);
    for dense_layers in [0, model.places()] {
        let placement = cached(&model, &lent, dense_layers);
        let mut loaded = start(&load(&model.path, &placement));
        assert_identical(&script.run(&mut loaded, |_| {}), &plain, &placement);
        let counts = loaded.executor().counts();
        assert!(
            counts.uploads >= 48,
            "as many uploads as there are slots: {counts:?}"
        );
    }
}

#[test]
fn saved_heat_gives_a_warm_start_and_a_frozen_cache_stays_put() {
    let (_turn, lent) = lend();
    let (model, script) = (model(3.0), concurrent_requests());
    let (placement, folder) = (cached(&model, &lent, 0), tempfile::tempdir().unwrap());
    let run = |frozen| {
        let mut load = load(&model.path, &placement);
        (load.live.frozen, load.heat_dir) = (frozen, Some(folder.path().into()));
        let mut loaded = start(&load);
        script.run(&mut loaded, |_| {});
        loaded.executor().counts()
    };

    let cold = run(true);
    assert_eq!((cold.uploads, run(true)), (0, cold));
    assert!(run(false).uploads > 0);
    let warm = run(true);
    assert!(
        cold.hits * 100 < cold.uses * 55 && warm.hits * 100 > warm.uses * 80,
        "{cold:?}, then {warm:?}"
    );
}

#[test]
fn steps_and_their_figures_never_wait_for_the_thread_that_has_the_pins() {
    let (_turn, lent) = lend();
    let (model, script) = (model(0.0), concurrent_requests());
    let load = load(&model.path, &cached(&model, &lent, 0));
    let ((send_stalled, stalled), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    // As a disk or a device might keep it.
    let (pins, pin_inbox) = PinControl::new(load.live, move |event| {
        if let WorkerEvent::Updated(_) = event {
            send_stalled.send(()).unwrap();
            let _ = released.recv();
        }
    });
    let mut loaded = LoadedModel::load(&load, pin_inbox, &mut |_| {}).unwrap();
    pins.update(load.live);
    stalled.recv().unwrap();

    let logits = script.run(&mut loaded, |_| {});
    loaded.idle();
    let counts = loaded.executor().counts();
    drop(release);
    assert_identical(&logits, &script.run_plain(&model.path), &load.placement);
    assert!(counts.hits > 0 && counts.uploads == 0, "{counts:?}");
}

#[test]
fn pins_move_only_between_requests_or_to_obey_a_lower_lease() {
    let (_turn, lent) = lend();
    let model = model(0.0);
    let mut load = load(&model.path, &cached(&model, &lent, 0));
    load.live.lease = MIN_STAGING;
    let (send, events) = mpsc::channel();
    let (pins, pin_inbox) = PinControl::new(load.live, move |event| drop(send.send(event)));
    let mut loaded = LoadedModel::load(&load, pin_inbox, &mut |_| {}).unwrap();
    let lease = |lease| pins.update(LiveSettings { lease, ..load.live });
    let next_pinned = |patience| match events.recv_timeout(patience).ok()? {
        WorkerEvent::Pins(stats) | WorkerEvent::Updated(stats) => Some(stats.pinned.weights),
        other => panic!("{other:?}"),
    };
    let (glance, long) = (Duration::from_millis(600), Duration::from_secs(60));

    Script(vec![(0..1, 1, true)]).run(&mut loaded, |_| {});
    lease(4 * MIN_STAGING);
    assert!(std::iter::from_fn(|| next_pinned(glance)).all(|bytes| bytes == 0));
    loaded.idle();
    while next_pinned(long).unwrap() == 0 {}

    Script(vec![(1..2, 1, true)]).run(&mut loaded, |_| {});
    lease(MIN_STAGING);
    while next_pinned(long).unwrap() > 0 {}
}
