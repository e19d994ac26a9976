//! Limits that a process sets for itself, and the kernel enforces.

use std::time::Duration;
use std::{fs, io, ptr};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Kills the process once it has used this much more processor time. Zero lifts the limit.
pub fn limit_time(time: Duration) {
    let mut timer = libc::itimerval {
        it_interval: libc::timeval {
            tv_sec: 0,
            tv_usec: 0,
        },
        it_value: libc::timeval {
            tv_sec: time.as_secs() as _,
            tv_usec: time.subsec_micros() as _,
        },
    };
    // SAFETY: the call only reads the timer. It cannot fail for a valid one.
    unsafe {
        libc::syscall(
            libc::SYS_setitimer,
            libc::ITIMER_PROF,
            &raw mut timer,
            ptr::null_mut::<libc::itimerval>(),
        )
    };
}

/// Has allocations fail past this many more bytes, threads' stacks included. `None` lifts the limit.
pub fn limit_memory(more: Option<u64>) -> io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_DATA)?;
    let soft = match more {
        Some(more) => hard.min(status("VmData:")? + more),
        None => hard,
    };
    Ok(setrlimit(Resource::RLIMIT_DATA, soft, hard)?)
}

/// The bytes in memory that no file backs.
pub fn own_memory() -> io::Result<u64> {
    status("RssAnon:")
}

fn status(name: &str) -> io::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
    let kibibytes = line.and_then(|number| number.trim().parse::<u64>().ok());
    Ok(kibibytes.ok_or(io::ErrorKind::Unsupported)? << 10)
}

/// Lets other threads go before this one, for good.
pub fn give_way() {
    // SAFETY: it takes a plain number, and on Linux affects only the calling thread.
    unsafe { libc::nice(10) };
}

/// Returns the heap's free pages to the system, which `free` does only for those at its end.
pub fn give_back_heap() {
    // SAFETY: it touches no block that is in use, and takes the heap's own locks.
    unsafe { libc::malloc_trim(0) };
}
