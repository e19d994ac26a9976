//! A count that rises as long as the engine gets anywhere, even within one long step.

use std::sync::atomic::{AtomicU64, Ordering};

static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// Something more is done: an operation, a tensor, a step.
pub fn note_progress() {
    PROGRESS.fetch_add(1, Ordering::Relaxed);
}

pub fn progress() -> u64 {
    PROGRESS.load(Ordering::Relaxed)
}

/// The CPU back end asks after each operation whether to abort.
pub(crate) extern "C" fn never_abort(_: *mut std::ffi::c_void) -> bool {
    note_progress();
    false
}
