//! Each way of registering, and the bytes that reach the card by it.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use berth_pin::{Backing, Pins};
use berth_tests::MIB;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::child::{limit_locks, vm_lck};
use crate::driver::{counts, upload, with_driver};
use crate::experts::{CHUNK, Experts, STAGING, areas_of, lease};

const LEASE: u64 = 6 * MIB;
const READ_ONLY: (&str, u64) = ("CLAIM_READ_ONLY", 1);

/// Uploads every tensor. All must arrive, from registered memory, staged or not as the pins say.
#[track_caller]
fn assert_uploads(experts: &Experts, pins: &mut Pins) {
    let (staging, registered) = (pins.stats().pinned.staging, pins.registered());
    assert_eq!(counts().registered, staging + registered);
    let sources: Vec<_> = Experts::tensors()
        .map(|tensor| &experts.memory[tensor])
        .collect();
    let (arrived, direct) = upload(pins, &sources);
    assert!(
        Experts::tensors()
            .zip(arrived)
            .all(|(tensor, bytes)| experts.truth[tensor] == bytes)
    );
    assert_eq!((direct, counts().copied_pageable), (registered, 0));
}

#[track_caller]
fn assert_fills(bytes: u64, room: u64) {
    assert!(bytes <= room && room - bytes < CHUNK, "{bytes} of {room}");
}

/// Nothing is left registered, locked or mapped twice, and the driver refused this many calls.
#[track_caller]
fn assert_drops_cleanly(experts: &Experts, pins: Pins, refusals: u64) {
    drop(pins);
    let left = counts();
    assert_eq!((left.registered, left.retained, vm_lck()), (0, 0, 0));
    assert_eq!(left.refusals, refusals);
    let inode = experts.file.metadata().unwrap().ino();
    let of_file = areas_of(std::process::id())
        .into_iter()
        .filter(|area| area.inode == inode);
    let ours = experts.areas();
    assert_eq!(ours.len(), 1, "{ours:x?}");
    assert_eq!(of_file.count(), usize::from(ours[0].inode == inode));
    assert!(**experts.memory == *experts.truth);
}

enum Way {
    InPlace,
    Copies,
}

fn a_file_is_registered(settings: &[(&str, u64)], cards: &[u32], way: Way, refusals: u64) {
    with_driver(settings, || {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), cards);
        lease(&mut pins, LEASE, true);
        let pinned = pins.stats().pinned;
        assert_fills(pins.registered(), LEASE - STAGING);
        assert_eq!(
            (pinned.weights, pins.stats().note),
            (pins.registered(), None)
        );
        let expected = match way {
            Way::InPlace => (pinned.weights, 0),
            Way::Copies => (0, pinned.weights),
        };
        assert_eq!((counts().registered_read_only, experts.copied()), expected);
        assert_uploads(&experts, &mut pins);
        assert_drops_cleanly(&experts, pins, refusals);
        assert_eq!(experts.copied(), 0);
    });
}

#[test]
fn a_file_is_registered_in_place_where_the_card_allows_it() {
    a_file_is_registered(&[READ_ONLY], &[0], Way::InPlace, 0);
}

#[test]
fn otherwise_copies_are_registered_and_later_undone() {
    a_file_is_registered(&[], &[0], Way::Copies, 0);
}

#[test]
fn one_card_without_the_attribute_means_copies_for_all() {
    a_file_is_registered(&[("CARDS", 2), READ_ONLY], &[0, 1], Way::Copies, 0);
}

#[test]
fn a_card_that_reads_no_experts_has_no_say() {
    a_file_is_registered(
        &[("CARDS", 2), ("CLAIM_READ_ONLY", 2)],
        &[1],
        Way::InPlace,
        0,
    );
}

#[test]
fn a_card_that_claims_the_attribute_and_fails_is_asked_once() {
    a_file_is_registered(&[READ_ONLY, ("REFUSE_READ_ONLY", 1)], &[0], Way::Copies, 1);
}

#[test]
fn anonymous_experts_are_registered_as_they_are() {
    with_driver(&[READ_ONLY], || {
        let experts = Experts::new(Backing::Anonymous);
        let mut pins = experts.pins(Some(STAGING), &[0]);
        lease(&mut pins, LEASE, true);
        assert_fills(pins.registered(), LEASE - STAGING);
        assert_eq!(counts().registered_read_only, 0);
        assert_uploads(&experts, &mut pins);
        drop(pins);
        assert_eq!(
            (counts().registered, counts().refusals, vm_lck()),
            (0, 0, 0)
        );
    });
}

#[test]
fn with_register_off_experts_are_only_locked_and_every_upload_is_staged() {
    with_driver(&[], || {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[0]);
        for register in [false, true, false] {
            lease(&mut pins, LEASE, register);
            let pinned = pins.stats().pinned;
            assert_fills(pinned.weights, LEASE - STAGING);
            assert_eq!(vm_lck(), STAGING + pinned.weights);
            let registered = if register { pinned.weights } else { 0 };
            assert_eq!(
                (pins.registered(), experts.copied()),
                (registered, registered)
            );
            assert_uploads(&experts, &mut pins);
        }
        assert_drops_cleanly(&experts, pins, 0);
    });
}

#[test]
fn a_failure_midway_is_rolled_back_and_reported_until_its_advice_is_taken() {
    with_driver(&[("ROOM", STAGING + MIB)], || {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[0]);
        lease(&mut pins, LEASE, true);
        let pinned = pins.stats().pinned;
        assert_eq!((pins.registered(), experts.copied()), (MIB, MIB));
        assert_fills(pinned.weights, LEASE - STAGING);
        let note = pins.stats().note.unwrap();
        for expected in [
            "after 1 MiB",
            "OUT_OF_MEMORY",
            "pin_cap",
            "register = false",
        ] {
            assert!(note.contains(expected), "{note}");
        }
        assert_uploads(&experts, &mut pins);

        experts.heat(&mut pins, 4);
        lease(&mut pins, STAGING + MIB, true);
        let pinned = pins.stats().pinned;
        assert_fills(pins.registered(), MIB);
        assert_eq!(
            (pinned.weights, pins.stats().note),
            (pins.registered(), None)
        );
        assert_uploads(&experts, &mut pins);
        assert_drops_cleanly(&experts, pins, 1);
    });
}

#[test]
fn a_driver_that_registers_nothing_still_gets_every_byte() {
    with_driver(&[("ROOM", 0)], || {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[0]);
        for register in [true, false] {
            lease(&mut pins, LEASE, register);
            assert!(pins.stats().note.unwrap().contains("OUT_OF_MEMORY"));
            assert_fills(vm_lck(), LEASE);
            let (arrived, direct) = upload(&mut pins, &[&experts.memory]);
            assert!(arrived[0] == experts.truth && direct == 0);
        }
        assert_drops_cleanly(&experts, pins, 2);
    });
}

#[test]
fn registered_memory_needs_no_right_to_lock() {
    with_driver(&[], || {
        limit_locks(64 << 10);
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[0]);
        let all = pins.max_lease();
        lease(&mut pins, all, true);
        let pinned = pins.stats().pinned;
        assert_eq!(
            (pinned.staging + pins.registered(), pins.stats().note),
            (all, None)
        );
        assert_uploads(&experts, &mut pins);
        assert_drops_cleanly(&experts, pins, 0);
    });
}

/// Leases and heat change on threads that have no context, while another reads as the host's
/// kernels do.
fn churn(settings: &[(&str, u64)]) {
    with_driver(settings, || {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(3 * MIB), &[0]);
        let (mut random, done) = (SmallRng::seed_from_u64(3), AtomicBool::new(false));
        let (memory, truth): (&[u8], &[u8]) = (&experts.memory, &experts.truth);
        let hot: Vec<_> = Experts::tensors()
            .map(|tensor| experts.addresses(tensor))
            .collect();
        let mut step = || {
            let bytes = random.random_range(STAGING..8 * MIB);
            let register = random.random_ratio(5, 6);
            let heat: Vec<_> = hot
                .iter()
                .map(|span| (span.clone(), random.random()))
                .collect();
            pins.set_lease(bytes, register).unwrap();
            assert!(counts().registered <= bytes && vm_lck() <= bytes);
            pins.set_heat(heat.into_iter());
            while pins.pin_next() {}
            let pinned = pins.stats().pinned;
            assert_fills(pinned.staging + pinned.weights, bytes);
            assert_eq!(pins.registered(), if register { pinned.weights } else { 0 });
            assert_eq!(counts().registered, pinned.staging + pins.registered());

            let start = random.random_range(0..memory.len() / 2);
            let part = start..random.random_range(start..memory.len());
            assert!(upload(&mut pins, &[&memory[part.clone()]]).0[0] == truth[part]);
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    assert!(memory == truth);
                }
            });
            let steps =
                (0..24).try_for_each(|_| thread::scope(|scope| scope.spawn(&mut step).join()));
            done.store(true, Ordering::Relaxed);
            steps.unwrap();
        });
        assert_drops_cleanly(&experts, pins, 0);
    });
}

#[test]
fn registrations_in_place_follow_leases_and_heat() {
    churn(&[READ_ONLY]);
}

#[test]
fn copies_follow_leases_and_heat_and_readers_notice_nothing() {
    churn(&[]);
}
