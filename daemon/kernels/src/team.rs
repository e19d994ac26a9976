//! Runs work on the engine's own threads.
//!
//! ggml's CPU back end uses OpenMP. A parallel region started from the same thread gets the same
//! team, so berth's kernels and the engine's never spin against each other.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

#[link(name = "gomp")]
unsafe extern "C" {
    fn GOMP_parallel(
        work: unsafe extern "C" fn(*mut c_void),
        data: *mut c_void,
        threads: c_uint,
        flags: c_uint,
    );
    fn GOMP_barrier();
    fn omp_get_thread_num() -> c_int;
}

/// One of the threads of [`run`].
pub(crate) struct Member(usize);

/// Runs `work` on each of up to `threads` threads, this one included. A panic in it aborts.
pub(crate) fn run<Work: Fn(&Member) + Sync>(threads: usize, work: Work) {
    unsafe extern "C" fn enter<Work: Fn(&Member)>(work: *mut c_void) {
        // SAFETY: this is the address of `work` below, which outlives the region.
        unsafe { (*work.cast::<Work>())(&Member(omp_get_thread_num() as usize)) }
    }
    // SAFETY: `work` may be shared between threads, and the call returns when all have finished.
    unsafe {
        GOMP_parallel(
            enter::<Work>,
            (&raw const work).cast_mut().cast(),
            threads as c_uint,
            0,
        )
    }
}

/// Does each of `count` items on one of the threads. If they cover few `values` in all, this thread
/// does them, as waking the team would take longer.
pub(crate) fn for_each(threads: usize, values: usize, count: usize, work: impl Fn(usize) + Sync) {
    let items = WorkQueue::new(count);
    let all = || std::iter::from_fn(|| items.take()).for_each(&work);
    if values < 1 << 15 {
        all()
    } else {
        run(threads, |_| all())
    }
}

impl Member {
    /// Waits for the whole team, and then sees all that it has written.
    pub(crate) fn barrier(&self) {
        // SAFETY: a member exists only inside a parallel region.
        unsafe { GOMP_barrier() }
    }
}

/// Numbered work items, each of which goes to the first thread that is free.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct WorkQueue {
    next: AtomicUsize,
    count: usize,
}

impl WorkQueue {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            next: AtomicUsize::new(0),
            count,
        }
    }

    #[inline]
    pub(crate) fn take(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&item| item < self.count)
    }

    /// A quarter of what is left, as each atomic update stalls the reads and writes under way.
    #[inline]
    fn take_some(&self) -> Option<Range<usize>> {
        let left = self
            .count
            .checked_sub(self.next.load(Ordering::Relaxed) + 1)?;
        let first = self.next.fetch_add(left / 4 + 1, Ordering::Relaxed);
        (first < self.count).then(|| first..self.count.min(first + left / 4 + 1))
    }
}

/// Numbered work items, dealt to the threads in runs, so that each reads memory in order. A thread
/// that has finished its own run helps with the others'.
#[derive(Debug)]
pub(crate) struct ThreadQueues(Vec<WorkQueue>);

impl ThreadQueues {
    pub(crate) fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| WorkQueue::new(0)).collect())
    }

    pub(crate) fn threads(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn deal(&mut self, count: usize) {
        let threads = self.threads();
        for (thread, run) in self.0.iter_mut().enumerate() {
            *run = WorkQueue {
                next: (count * thread / threads).into(),
                count: count * (thread + 1) / threads,
            };
        }
    }

    pub(crate) fn dealt_to(&self, member: &Member) -> Range<usize> {
        let start = member
            .0
            .checked_sub(1)
            .map_or(0, |before| self.0[before].count);
        start..self.0[member.0].count
    }

    #[inline(always)]
    pub(crate) fn each_item(&self, member: &Member, mut work: impl FnMut(usize)) {
        for offset in 0..self.threads() {
            let run = &self.0[(member.0 + offset) % self.threads()];
            while let Some(items) = run.take_some() {
                for item in items {
                    work(item);
                }
            }
        }
    }
}

/// Memory that several threads write, each to parts of its own.
#[derive(Clone, Copy)]
pub(crate) struct Shared<T>(pub *mut T);

// SAFETY: the items that use it never overlap, and a barrier separates writing from reading.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub(crate) fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}
