//! The default number of threads.

use std::collections::BTreeSet;
use std::{fs, io, thread};

/// The cores that this process may use. A core's second thread only slows decoding down.
pub fn cores() -> u32 {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let siblings = |cpu: io::Result<fs::DirEntry>| {
        fs::read_to_string(cpu.ok()?.path().join("topology/thread_siblings_list")).ok()
    };
    let cpus = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten();
    match cpus.filter_map(siblings).collect::<BTreeSet<_>>().len() {
        0 => allowed as u32,
        physical => physical.min(allowed) as u32,
    }
}

/// The same, but one hardware thread is left to drive the GPU. A team's thread that had to share its
/// own would hold all the others up.
pub(crate) fn cores_beside_gpu() -> u32 {
    let allowed = thread::available_parallelism().map_or(1, usize::from) as u32;
    cores().min(allowed - 1).max(1)
}
