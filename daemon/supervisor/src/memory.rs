//! The bound on the memory of all bodies and answers.
//!
//! What is held for as long as a client likes is charged to a pool, and refused if that is full.
//! Reading or writing JSON takes many times its size, but not for long, so it waits for its turn.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use berth_api::size_text;
use berth_translations::ApiError;
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_blocking;

/// Of requests that are not over.
pub static BODIES: Pool = Pool::new(256 << 20, "requests");
/// That are not whole, or that their clients have not read.
pub static ANSWERS: Pool = Pool::new(128 << 20, "answers");

/// So much of each is free, so that `ctl` and a stream that is being read always get through.
const FREE: usize = 16 << 10;
/// Anything larger leaves the last quarter of its pool to the others.
const LARGE: usize = 1 << 20;

/// The most scratch memory for one piece of work.
pub const MOST_SCRATCH: usize = 224 << 20;
/// Less is too quick to be worth a thread.
const INLINE: usize = 256 << 10;
/// Work of ordinary size has a lane of its own, in which it never waits for the largest.
const ORDINARY: usize = 32 << 20;
static LANES: [Semaphore; 2] = [
    Semaphore::const_new(ORDINARY),
    Semaphore::const_new(MOST_SCRATCH),
];

static FREED: Notify = Notify::const_new();

pub struct Pool {
    size: usize,
    holds: &'static str,
    used: AtomicUsize,
}

/// Some of a pool, until it is dropped.
pub struct Charge {
    pool: &'static Pool,
    bytes: usize,
}

struct Charged(
    Vec<u8>,
    #[expect(dead_code, reason = "it is held for its drop")] Charge,
);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Pool {
    const fn new(size: usize, holds: &'static str) -> Self {
        Self {
            size,
            holds,
            used: AtomicUsize::new(0),
        }
    }

    pub fn empty(&'static self) -> Charge {
        Charge {
            pool: self,
            bytes: 0,
        }
    }

    /// Charges for the bytes until their last copy is dropped.
    pub fn hold(&'static self, bytes: impl Into<Vec<u8>>) -> Result<Bytes, ApiError> {
        self.empty().hold(bytes.into())
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Only growing can fail.
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        let (Pool { size, holds, used }, [before, after]) = (
            self.pool,
            [self.bytes, bytes].map(|it| it.saturating_sub(FREE)),
        );
        let limit = if bytes > LARGE { size / 4 * 3 } else { *size };
        let changed = |used: usize| {
            Some(used - before + after).filter(|&used| after <= before || used <= limit)
        };
        used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, changed)
            .map_err(|used| {
                let message = format!(
                    "{holds} of {} are waiting already. Try again later",
                    size_text(used as u64)
                );
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
            })?;
        if after < before {
            FREED.notify_one();
        }
        self.bytes = bytes;
        Ok(())
    }

    pub fn hold(mut self, mut bytes: Vec<u8>) -> Result<Bytes, ApiError> {
        bytes.shrink_to_fit();
        self.resize(bytes.len())?;
        Ok(Bytes::from_owner(Charged(bytes, self)))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}

/// Does work that takes about so many bytes, on a thread that nobody else waits for.
pub async fn with_scratch<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= INLINE {
        return work();
    }
    let lane = &LANES[usize::from(bytes > ORDINARY / 2)];
    let turn = lane.acquire_many(bytes.min(MOST_SCRATCH) as u32).await;
    let done = spawn_blocking(move || {
        let outcome = work();
        // Or the next in this lane would take as much again, from another thread's heap.
        match bytes > ORDINARY / 2 {
            true => berth_sandbox::give_back_heap(),
            false => FREED.notify_one(),
        }
        drop(turn);
        outcome
    });
    done.await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Returns freed memory to the system, for as long as the daemon runs.
pub async fn give_back() {
    loop {
        FREED.notified().await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let _ = spawn_blocking(berth_sandbox::give_back_heap).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_charges_leave_room_for_small_ones_and_the_smallest_always_fit() {
        static POOL: Pool = Pool::new(16 << 20, "tests");
        let fill =
            |size| Vec::from_iter(std::iter::from_fn(|| POOL.hold(vec![0; size + FREE]).ok()));
        let (large, small) = (fill(2 << 20), fill(512 << 10));
        assert_eq!((large.len(), small.len()), (6, 8));
        assert!(POOL.hold(vec![0; FREE]).is_ok());
        assert_eq!(POOL.hold(vec![0; FREE + 1]).unwrap_err().status, 429);
        drop((large, small));
        assert_eq!(POOL.used.load(Ordering::Relaxed), 0);
    }
}
