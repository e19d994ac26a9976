//! Notices when a mapped file is written over, which changes the weights under a running model
//! without any error. One that is deleted or renamed over stays as it was.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use berth_store::{ModelFiles, Stamp};

use crate::Error;

const CHECK_EVERY: Duration = Duration::from_millis(250);

pub struct FileGuard {
    path: PathBuf,
    /// `None` where the weights were copied.
    mapped: Option<(Stamp, String)>,
    checked_at: Instant,
}

impl FileGuard {
    /// `key` is the content key of files that are mapped.
    pub fn new(files: &ModelFiles, key: Option<String>) -> Self {
        Self {
            path: files.path().to_owned(),
            mapped: key.map(|key| (files.stamp().clone(), key)),
            checked_at: Instant::now(),
        }
    }

    pub fn check(&mut self) -> Result<(), Error> {
        self.checked_at = Instant::now();
        let Some((stamp, key)) = &mut self.mapped else {
            return Ok(());
        };
        if let Some(shard) = stamp.written_shard() {
            // `touch` does no harm.
            let is_same = |files: &ModelFiles| files.content_key().is_ok_and(|now| now == *key);
            let files = ModelFiles::open(&self.path).ok().filter(is_same);
            let files = files.ok_or_else(|| Error::Rewritten(shard.to_owned()))?;
            *stamp = files.stamp().clone();
        }
        Ok(())
    }

    pub fn check_now_and_then(&mut self) -> Result<(), Error> {
        match self.checked_at.elapsed() < CHECK_EVERY {
            true => Ok(()),
            false => self.check(),
        }
    }
}
