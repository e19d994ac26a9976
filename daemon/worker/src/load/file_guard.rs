//! Notices when a mapped file is written to, which changes the weights under a running model
//! without any error. One that is deleted, moved or renamed over stays as it was.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use berth_store::ModelFiles;

use crate::Error;

#[derive(Default)]
pub struct FileGuard(Vec<(PathBuf, File, State)>);

#[derive(PartialEq)]
struct State {
    /// Its length and its time of modification, which the kernel sets before it writes.
    content: (u64, i64, i64),
    /// A writer can set the other time back, but not this one.
    changed: (i64, i64),
    /// What else sets that: its links, its mode, its owners and its name.
    labels: (u64, u32, u32, u32, PathBuf),
}

impl State {
    fn of(file: &File) -> io::Result<Self> {
        let it = file.metadata()?;
        let name = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(Self {
            content: (it.len(), it.mtime(), it.mtime_nsec()),
            changed: (it.ctime(), it.ctime_nsec()),
            labels: (it.nlink(), it.mode(), it.uid(), it.gid(), name),
        })
    }
}

impl FileGuard {
    pub fn new(files: &ModelFiles) -> Result<Self, Error> {
        let open = |path: &PathBuf| {
            let opened = File::open(path).and_then(|file| Ok((State::of(&file)?, file)));
            let (state, file) = opened.map_err(|_| Error::ChangedWhileLoading(path.clone()))?;
            Ok((path.clone(), file, state))
        };
        files
            .shards()
            .iter()
            .map(open)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Passes only if no write had begun when it was called.
    pub fn check(&mut self) -> Result<(), Error> {
        for (path, file, before) in &mut self.0 {
            let now = file.metadata().map(|it| (it.ctime(), it.ctime_nsec()));
            if now.is_ok_and(|changed| changed == before.changed) {
                continue;
            }
            let is_relabelled =
                |now: &State| now.content == before.content && now.labels != before.labels;
            *before = State::of(file)
                .ok()
                .filter(is_relabelled)
                .ok_or_else(|| Error::Rewritten(path.clone()))?;
        }
        Ok(())
    }
}
