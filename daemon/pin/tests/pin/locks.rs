//! Locks as the kernel counts them. Every lease fits the usual limit of 8 MiB.

use berth_pin::{Backing, Error, Pins, UploadSink};
use berth_tests::MIB;

use crate::child::{alone, limit_locks, vm_lck};
use crate::experts::{CHUNK, Experts, STAGING, lease};

#[track_caller]
fn assert_locks(pins: &Pins, room: u64) {
    let pinned = pins.stats().pinned;
    assert_eq!(vm_lck(), pinned.staging + pinned.weights);
    assert!(vm_lck() <= room && room - vm_lck() < CHUNK, "{pinned:?}");
}

#[test]
fn the_kernel_locks_what_is_reported_as_the_lease_grows_and_shrinks() {
    alone(|| {
        for backing in [Backing::File, Backing::Anonymous] {
            let experts = Experts::new(backing);
            let mut pins = experts.pins(Some(3 * MIB), &[]);
            for bytes in [5 * MIB, STAGING, 8 * MIB, 3 * MIB - 1, 4 * MIB + 12_345] {
                pins.set_lease(bytes, true).unwrap();
                assert!(vm_lck() <= bytes);
                while pins.pin_next() {}
                assert_locks(&pins, bytes);
                assert_eq!(pins.stats().note, None);
            }
            let refused = pins.set_lease(STAGING - 1, true);
            assert!(matches!(refused, Err(Error::LeaseTooSmall { .. })));
            assert_locks(&pins, 4 * MIB + 12_345);
            drop(pins);
            assert_eq!(vm_lck(), 0);
        }
    });
}

#[test]
fn a_limit_on_the_experts_holds_whatever_the_lease() {
    alone(|| {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.limited_pins(None, &[], Some(MIB));
        lease(&mut pins, 8 * MIB, true);
        assert_locks(&pins, MIB);
        assert_eq!(pins.max_lease(), MIB);
    });
}

/// All that is locked lies in this tensor.
#[track_caller]
fn assert_locked_in(experts: &Experts, tensor: usize) {
    let hot = experts.addresses(Experts::tensor(tensor));
    let locked: Vec<_> = experts
        .areas()
        .into_iter()
        .filter(|area| area.locked)
        .collect();
    assert!(!locked.is_empty());
    for area in locked {
        assert!(hot.start <= area.addresses.start && area.addresses.end <= hot.end);
    }
}

#[test]
fn locks_follow_heat() {
    alone(|| {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(None, &[]);
        lease(&mut pins, 2 * MIB, true);
        for tensor in [3, 0, 5] {
            experts.heat(&mut pins, tensor);
            assert_locks(&pins, 2 * MIB);
            assert_locked_in(&experts, tensor);
        }
    });
}

#[test]
fn under_a_low_limit_the_true_bytes_are_given_and_still_follow_heat() {
    alone(|| {
        limit_locks(MIB);
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(None, &[]);
        lease(&mut pins, 16 * MIB, true);
        for tensor in [2, 4] {
            experts.heat(&mut pins, tensor);
            assert_locks(&pins, MIB);
            let note = pins.stats().note.unwrap();
            assert!(
                note.contains("1 MiB of its 16 MiB") && note.contains("LimitMEMLOCK"),
                "{note}"
            );
            assert_locked_in(&experts, tensor);
        }
        lease(&mut pins, MIB, true);
        assert_eq!(pins.stats().note, None);
    });
}

#[test]
fn under_a_low_limit_growing_staging_takes_the_place_of_experts() {
    alone(|| {
        limit_locks(3 * MIB);
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(3 * MIB), &[]);
        lease(&mut pins, 3 * MIB - 1, true);
        assert!(pins.stats().pinned.weights > 0);
        lease(&mut pins, 16 * MIB, true);
        assert_eq!((pins.stats().pinned.staging, vm_lck()), (3 * MIB, 3 * MIB));
        assert!(pins.stats().note.unwrap().contains("LimitMEMLOCK"));
    });
}

/// The bytes that it was given.
#[derive(Default)]
struct Received(Vec<u8>);

impl UploadSink for Received {
    fn put(&mut self, _: usize, _: usize, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn drain(&mut self) {}
}

#[test]
fn with_no_right_to_lock_uploads_go_on_and_the_note_stays() {
    alone(|| {
        limit_locks(0);
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[]);
        for bytes in [4 * MIB, STAGING] {
            lease(&mut pins, bytes, true);
            assert_locks(&pins, 0);
            assert!(pins.stats().note.unwrap().contains("LimitMEMLOCK"));
        }
        let mut received = Received::default();
        pins.upload(&[&experts.memory], &mut received).unwrap();
        assert!(received.0 == experts.truth);
    });
}

#[test]
fn an_upload_from_a_cut_file_fails_with_nothing_copied() {
    alone(|| {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(Some(STAGING), &[]);
        lease(&mut pins, 4 * MIB, true);
        let [whole, cut] = [0, 1].map(Experts::tensor);
        experts.file.set_len(cut.start as u64 + MIB).unwrap();

        let mut received = Received::default();
        let sources = [&experts.memory[whole.clone()], &experts.memory[cut]];
        let error = pins.upload(&sources, &mut received).unwrap_err();
        assert!(error.to_string().contains("was it cut"), "{error}");
        assert!(received.0.is_empty());
        pins.upload(&sources[..1], &mut received).unwrap();
        assert!(received.0 == experts.truth[whole]);

        // What is gone cannot be locked, and no limit is to blame.
        experts.heat(&mut pins, 3);
        let pinned = pins.stats().pinned;
        assert_eq!(
            (vm_lck(), pins.stats().note),
            (pinned.staging + pinned.weights, None)
        );
    });
}
