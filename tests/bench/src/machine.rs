//! What the machine has, and how fast it reads memory.

use std::hint::black_box;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

/// Well past any processor's caches.
const BUFFER_BYTES: usize = 2 << 30;

/// The values of a key in a file of `key: value` lines.
fn values(file: &str, key: &str) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs
        .filter(|(name, _)| name.trim() == key)
        .map(|(_, value)| value.trim().to_owned())
        .collect()
}

pub fn processor() -> String {
    let name = values("/proc/cpuinfo", "model name").pop();
    name.unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

/// Of the last minute.
pub fn load_average() -> String {
    let averages = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    averages.split(' ').take(1).collect()
}

pub fn available_memory() -> u64 {
    let available = values("/proc/meminfo", "MemAvailable").concat();
    let kib = available.trim_end_matches(" kB").parse::<u64>();
    kib.expect("Linux reports MemAvailable") << 10
}

/// One line about the first NVIDIA card, where there is one.
pub fn card(fields: &str) -> Option<String> {
    let output = Command::new("nvidia-smi")
        .args(["--id=0", "--format=csv,noheader"])
        .arg(format!("--query-gpu={fields}"))
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(u64);

/// Bytes a second, by the fastest way found. One load fetches a whole cache line, so the figure
/// does not depend on vector instructions.
pub fn read_bandwidth(threads: u32) -> f64 {
    let buffer = vec![CacheLine(1); BUFFER_BYTES / size_of::<CacheLine>()];
    let ways: [fn(&[CacheLine]) -> u64; 4] = [read::<1>, read::<2>, read::<4>, read::<8>];
    let pass = |read: fn(&[CacheLine]) -> u64| {
        let start = Instant::now();
        thread::scope(|scope| {
            for part in buffer.chunks(buffer.len().div_ceil(threads as usize)) {
                scope.spawn(move || black_box(read(black_box(part))));
            }
        });
        BUFFER_BYTES as f64 / start.elapsed().as_secs_f64()
    };
    ways.repeat(2).into_iter().map(pass).fold(0.0, f64::max)
}

/// A core's prefetcher may need several streams to keep the memory busy.
fn read<const STREAMS: usize>(lines: &[CacheLine]) -> u64 {
    let length = lines.len() / STREAMS;
    let streams: [_; STREAMS] = std::array::from_fn(|index| &lines[index * length..][..length]);
    (0..length)
        .map(|at| streams.iter().map(|stream| stream[at].0).sum::<u64>())
        .sum()
}
