//! Builds and loads the mock driver, and copies through it as a GPU's back end would.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use berth_pin::{MAX_COPY, Pins, UploadSink};
use berth_tests::run;
use cudarc::driver::{result, sys};

use crate::child::in_child;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
    std::fs::create_dir_all(&folder).unwrap();
    let built = folder.join(std::process::id().to_string());
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cuda/libcuda.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-o"]);
    run(cc.arg(&built).arg(source)).success();
    // Another run of the tests may have the old one loaded.
    std::fs::rename(built, folder.join("libcuda.so")).unwrap();
    folder
});

/// Makes the command look for libraries in `folder` before any other.
pub fn search_first(command: &mut Command, folder: &Path) {
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [folder.to_owned()]
        .into_iter()
        .chain(env::split_paths(&others));
    command.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap());
}

/// `settings` are those at the top of `libcuda.c`.
pub fn with_driver(settings: &[(&str, u64)], test: impl FnOnce()) {
    let prepare = |command: &mut Command| {
        search_first(command, &FOLDER);
        command.envs(
            settings
                .iter()
                .map(|(name, value)| (name, value.to_string())),
        );
    };
    in_child(prepare, test);
}

/// In bytes, but for the last two.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub registered: u64,
    pub registered_read_only: u64,
    pub copied_registered: u64,
    pub copied_pageable: u64,
    /// References to contexts.
    pub retained: u64,
    pub refusals: u64,
}

pub fn counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: the function has this signature in `libcuda.c`.
    unsafe {
        let read = sys::culib().get::<unsafe extern "C" fn(*mut Counts)>(b"mock_counts");
        read.expect("the mock driver is loaded")(&mut counts);
    }
    counts
}

/// Runs `work` with the first device's context current, and leaves none so.
pub fn in_context<T>(work: impl FnOnce() -> T) -> T {
    result::init().unwrap();
    // SAFETY: the context is retained for as long as it is current.
    unsafe {
        result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
        let outcome = work();
        result::ctx::set_current(std::ptr::null_mut()).unwrap();
        result::primary_ctx::release(0).unwrap();
        outcome
    }
}

/// Copies as late as it may, so that staging which is reused too soon shows as wrong bytes.
#[derive(Default)]
struct Card {
    targets: Vec<Vec<u8>>,
    queued: Vec<(usize, usize, *const [u8])>,
    copied_from: Vec<*const [u8]>,
}

impl UploadSink for Card {
    fn put(&mut self, source: usize, offset: usize, bytes: &[u8]) {
        assert!(bytes.len() <= MAX_COPY);
        self.queued.push((source, offset, bytes));
    }

    fn drain(&mut self) {
        for (source, offset, bytes) in self.queued.drain(..) {
            let target = self.targets[source][offset..][..bytes.len()].as_mut_ptr();
            // SAFETY: the target has room, and a sink's bytes are valid until it has drained.
            let status = unsafe { sys::cuMemcpyHtoD_v2(target as u64, bytes.cast(), bytes.len()) };
            assert_eq!(status, sys::CUresult::CUDA_SUCCESS);
            self.copied_from.push(bytes);
        }
    }
}

/// Gives what arrived, and how many bytes of it went through no staging.
pub fn upload(pins: &mut Pins, sources: &[&[u8]]) -> (Vec<Vec<u8>>, u64) {
    let mut card = Card {
        targets: sources.iter().map(|bytes| vec![0; bytes.len()]).collect(),
        ..Card::default()
    };
    in_context(|| pins.upload(sources, &mut card)).unwrap();
    assert!(card.queued.is_empty());
    let is_direct = |copy: &&*const [u8]| {
        (sources.iter()).any(|source| source.as_ptr_range().contains(&copy.cast()))
    };
    let direct = card.copied_from.iter().filter(is_direct);
    (card.targets, direct.map(|copy| copy.len() as u64).sum())
}
