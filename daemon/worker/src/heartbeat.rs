//! Signs of life for the supervisor, which ends a child that falls silent.
//!
//! That a thread runs proves nothing, as a driver spins while it waits for a card that has hung.
//! So a heartbeat needs work that has been finished, or nothing to do.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fs, io, thread};

use berth_plan::{DeviceAddress, Placement};
use berth_protocol::HEARTBEAT_INTERVAL;
use nix::sys::resource::{UsageWho, getrusage};
use serde::Serialize;

use crate::channel::Outbox;

/// Counts a thread's changes between work and rest, so it is odd while the thread works.
pub struct Activity(AtomicU64);

/// The main thread, which loads the model and runs its steps.
pub static ENGINE: Activity = Activity(AtomicU64::new(1));
static IS_LOADED: AtomicBool = AtomicBool::new(false);

impl Activity {
    pub fn busy(&self) {
        self.0.fetch_or(1, Ordering::Relaxed);
    }

    pub fn idle(&self) {
        self.0.fetch_add(self.changes() % 2, Ordering::Relaxed);
    }

    fn changes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub fn mark_loaded() {
    IS_LOADED.store(true, Ordering::Relaxed);
}

/// Sends `beat` from a thread of its own, for as long as this process gets anywhere. The thread also
/// ends the process once the supervisor has gone.
pub fn start(
    placement: Option<&Placement>,
    outbox: Outbox,
    beat: Option<impl Serialize + Send + 'static>,
) {
    let mut devices = placement.into_iter().flat_map(|it| &it.devices);
    let has_remote = devices.any(|device| matches!(device.address, DeviceAddress::Remote(_)));
    // Its own name keeps it out of `engine_wakings`.
    let thread = thread::Builder::new().name("heartbeat".into());
    let spawned = thread.spawn(move || {
        let mut last = Signs::default();
        loop {
            outbox.watch(HEARTBEAT_INTERVAL);
            let now = Signs::read(has_remote);
            if let Some(beat) = beat.as_ref().filter(|_| now.shows_life_since(&last)) {
                outbox.send(beat);
                last = now;
            }
        }
    });
    spawned.expect("the system has room for a thread");
}

#[derive(Clone, Copy, Default)]
struct Signs {
    engine: u64,
    /// A sum of counts that rise during the engine's work.
    work: u64,
}

impl Signs {
    fn read(has_remote: bool) -> Self {
        // A slow disk keeps one operation, or the mapping of a file, busy for minutes.
        let paging = getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| {
            let is_loading = !IS_LOADED.load(Ordering::Relaxed);
            let new_pages = usage.minor_page_faults() * i64::from(is_loading);
            usage.major_page_faults() + usage.block_reads() + new_pages
        });
        // So does a slow link, on which the engine sleeps and wakes as the bytes go through.
        let wakings = has_remote.then(engine_wakings).flatten().unwrap_or(0);
        Self {
            engine: ENGINE.changes(),
            work: berth_ggml::progress() + paging as u64 + wakings,
        }
    }

    fn shows_life_since(&self, last: &Self) -> bool {
        self.engine.is_multiple_of(2) || self.engine != last.engine || self.work != last.work
    }
}

/// How often the engine's threads have gone to sleep. They have the main thread's name, whereas
/// those of berth and of drivers, which wake by the clock, have their own.
fn engine_wakings() -> Option<u64> {
    let main = fs::read_to_string("/proc/self/comm").ok()?;
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
        let field = |name| Some(status.lines().find_map(|it| it.strip_prefix(name))?.trim());
        let count = field("voluntary_ctxt_switches:")?.parse::<u64>().ok();
        count.filter(|_| field("Name:") == Some(main.trim()))
    };
    let threads = fs::read_dir("/proc/self/task").ok()?;
    Some(threads.filter_map(of_thread).sum())
}

#[cfg(test)]
mod tests {
    use berth_ggml::{Batch, CacheType, Context, ContextOptions, Model, ModelOptions, progress};
    use berth_test_models::Spec;

    use super::*;

    #[test]
    fn a_load_and_a_step_show_progress_in_every_layer() {
        let (folder, spec) = (tempfile::tempdir().unwrap(), Spec::dense());
        let path = spec.write(folder.path().join("m.gguf"));
        let mut reports = 0;
        let model = Model::load(&path, &ModelOptions::default(), &mut |_| reports += 1).unwrap();
        let options = ContextOptions {
            context: 256,
            sequences: 1,
            batch: 8,
            outputs: 1,
            cache: CacheType::F16,
            threads: 1,
            step: 8,
        };
        let (mut context, mut batch) = (Context::new(&model, &options).unwrap(), Batch::default());
        batch.push(1, 0, 0, true);
        let before = progress();
        context.step(batch).unwrap();
        assert!(reports > spec.layers && progress() - before > spec.layers.into());
    }

    #[test]
    fn only_a_step_that_gets_nowhere_has_hung() {
        let lives = |last: [u64; 2], now: [u64; 2]| {
            let [last, now] = [last, now].map(|[engine, work]| Signs { engine, work });
            now.shows_life_since(&last)
        };
        assert!(lives([2, 5], [2, 5]), "it rests");
        assert!(lives([3, 5], [3, 6]), "a long step");
        assert!(lives([3, 5], [5, 5]), "one task after another");
        assert!(!lives([3, 5], [3, 5]), "a step has hung");
    }
}
