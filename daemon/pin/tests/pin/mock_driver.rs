//! The mock driver refuses each broken rule. Otherwise the tests that pass on it would show nothing.

use std::ops::Range;
use std::thread;

use berth_pin::{Backing, page_size};
use cudarc::driver::sys::{
    self, CU_MEMHOSTREGISTER_PORTABLE as PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY as READ_ONLY,
    CUresult, CUresult::*,
};

use crate::driver::{counts, in_context, with_driver};
use crate::experts::Experts;

fn pages(experts: &Experts, pages: Range<usize>) -> Range<usize> {
    experts.addresses(pages.start * page_size()..pages.end * page_size())
}

fn register(bytes: Range<usize>, flags: u32) -> CUresult {
    // SAFETY: the mock driver only notes the addresses.
    unsafe { sys::cuMemHostRegister_v2(bytes.start as *mut _, bytes.len(), flags) }
}

fn unregister(address: usize) -> CUresult {
    // SAFETY: as above.
    unsafe { sys::cuMemHostUnregister(address as *mut _) }
}

fn copy(bytes: Range<usize>) -> CUresult {
    let mut target = vec![0_u8; bytes.len()];
    // SAFETY: the target has room, and the source is mapped or else registered and so refused.
    unsafe {
        sys::cuMemcpyHtoD_v2(
            target.as_mut_ptr() as u64,
            bytes.start as *const _,
            bytes.len(),
        )
    }
}

#[test]
fn calls_need_a_started_driver_and_a_context_on_their_own_thread() {
    with_driver(&[], || {
        let memory = Experts::new(Backing::Anonymous);
        let page = pages(&memory, 0..1);
        let calls = || {
            [
                register(page.clone(), PORTABLE),
                copy(page.clone()),
                unregister(page.start),
            ]
        };
        assert_eq!(calls(), [CUDA_ERROR_NOT_INITIALIZED; 3]);
        in_context(|| {
            let elsewhere = thread::scope(|scope| scope.spawn(calls).join().unwrap());
            assert_eq!(elsewhere, [CUDA_ERROR_INVALID_CONTEXT; 3]);
            assert_eq!(calls(), [CUDA_SUCCESS; 3]);
        });
        assert_eq!(calls(), [CUDA_ERROR_INVALID_CONTEXT; 3]);
        assert_eq!(counts().refusals, 9);
    });
}

#[test]
fn a_registration_is_portable_whole_pages_that_are_free_and_fit() {
    with_driver(&[("ROOM", 4 * page_size() as u64)], || {
        let memory = Experts::new(Backing::Anonymous);
        let Range { start, end } = pages(&memory, 1..3);
        in_context(|| {
            for (bytes, flags) in [
                (start + 32..end, PORTABLE),
                (start..end - 32, PORTABLE),
                (start..start, PORTABLE),
                (0..page_size(), PORTABLE),
                (start..end, 0),
            ] {
                assert_eq!(register(bytes, flags), CUDA_ERROR_INVALID_VALUE);
            }
            for (run, outcome) in [
                (1..3, CUDA_SUCCESS),
                (0..2, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
                (2..4, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
                (3..6, CUDA_ERROR_OUT_OF_MEMORY),
                (3..5, CUDA_SUCCESS),
            ] {
                assert_eq!(register(pages(&memory, run), PORTABLE), outcome);
            }
            let inside = start + page_size();
            assert_eq!(unregister(inside), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
            assert_eq!(unregister(start), CUDA_SUCCESS);
            assert_eq!(unregister(start), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        });
    });
}

#[test]
fn a_copy_may_not_cross_an_edge_or_read_what_was_unmapped() {
    with_driver(&[], || {
        let memory = Experts::new(Backing::Anonymous);
        let [first, second] = [1..2, 2..3].map(|run| pages(&memory, run));
        in_context(|| {
            for run in [&first, &second] {
                assert_eq!(register(run.clone(), PORTABLE), CUDA_SUCCESS);
            }
            for edge in [first.start, second.start, second.end] {
                assert_eq!(copy(edge - 1..edge + 1), CUDA_ERROR_INVALID_VALUE);
                assert_eq!(
                    [copy(edge - 1..edge), copy(edge..edge + 1)],
                    [CUDA_SUCCESS; 2]
                );
            }
            assert_eq!(copy(pages(&memory, 0..4)), CUDA_ERROR_INVALID_VALUE);
            assert_eq!(
                (counts().copied_registered, counts().copied_pageable),
                (4, 2)
            );
            drop(memory);
            assert_eq!(
                [unregister(first.start), copy(first)],
                [CUDA_ERROR_INVALID_VALUE; 2]
            );
        });
    });
}

fn registering_a_file_gives(settings: &[(&str, u64)], outcome: CUresult) {
    with_driver(settings, || {
        let file = Experts::new(Backing::File);
        in_context(|| {
            assert_eq!(
                register(pages(&file, 0..1), PORTABLE),
                CUDA_ERROR_INVALID_VALUE
            );
            assert_eq!(register(pages(&file, 0..1), PORTABLE | READ_ONLY), outcome);
        });
    });
}

#[test]
fn a_file_registers_only_as_read_only() {
    registering_a_file_gives(&[("CLAIM_READ_ONLY", 1)], CUDA_SUCCESS);
}

#[test]
fn a_file_does_not_register_without_the_attribute() {
    registering_a_file_gives(&[], CUDA_ERROR_NOT_SUPPORTED);
}

#[test]
fn a_device_can_claim_the_attribute_and_fail() {
    let settings = [("CLAIM_READ_ONLY", 1), ("REFUSE_READ_ONLY", 1)];
    registering_a_file_gives(&settings, CUDA_ERROR_INVALID_VALUE);
}
