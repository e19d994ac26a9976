//! Fetches one file, and checks it against the repository's checksum.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

use super::error::{PullError, Result};
use super::hub::{RemoteFile, Repo, with_retries};
use super::progress::Progress;
use crate::store::at;

const BUFFER_BYTES: usize = 1 << 20;
/// The largest tokenizers take about 35 MiB.
const MAX_IN_MEMORY: u64 = 128 << 20;

/// The hash of a file's first `bytes`.
struct Checksum<'a> {
    hash: Box<dyn DynDigest>,
    expected: &'a str,
    bytes: u64,
}

impl<'a> Checksum<'a> {
    fn new(file: &'a RemoteFile) -> Self {
        if let Some(large) = &file.lfs {
            return Self {
                hash: Box::new(Sha256::default()),
                expected: &large.oid,
                bytes: 0,
            };
        }
        let mut hash = Box::new(Sha1::default());
        hash.update(format!("blob {}\0", file.bytes).as_bytes());
        Self {
            hash,
            expected: &file.oid,
            bytes: 0,
        }
    }

    fn add(&mut self, buffer: &[u8]) {
        self.hash.update(buffer);
        self.bytes += buffer.len() as u64;
    }

    fn holds(self) -> bool {
        self.hash
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
            == self.expected
    }
}

pub fn in_memory(repo: &Repo, file: &RemoteFile) -> Result<Vec<u8>> {
    if file.bytes > MAX_IN_MEMORY {
        let reason = format!("{} is larger than {} MiB", file.path, MAX_IN_MEMORY >> 20);
        return Err(PullError::Import {
            repo: repo.name.clone(),
            reason,
        });
    }
    let bytes = with_retries(|| {
        let mut bytes = vec![0; file.bytes as usize];
        let mut body = repo.get(file, 0)?.1.into_reader();
        body.read_exact(&mut bytes)
            .map_err(|cause| repo.broke_off(file, cause))?;
        Ok(bytes)
    })?;
    let mut checksum = Checksum::new(file);
    checksum.add(&bytes);
    checksum
        .holds()
        .then_some(bytes)
        .ok_or_else(|| PullError::Checksum(file.path.clone()))
}

/// Goes on from what `path` already holds.
pub fn to_file(repo: &Repo, file: &RemoteFile, path: &Path, progress: &mut Progress) -> Result<()> {
    let out = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
        .map_err(at(path))?;
    let mut download = Download {
        repo,
        file,
        path,
        out,
        checksum: Checksum::new(file),
        buffer: vec![0; BUFFER_BYTES],
    };
    let resumed = download.read_back(progress).map_err(at(path))?;
    progress.begin(
        format!("downloading {}", file.path.escape_debug()),
        file.bytes,
    );
    while download.checksum.bytes < file.bytes {
        // A try that got further than any before it is not counted as a failure.
        let furthest = download.checksum.bytes;
        with_retries(|| match download.fetch(progress) {
            Err(PullError::Network { .. }) if download.checksum.bytes > furthest => Ok(()),
            outcome => outcome,
        })?;
    }
    if download.checksum.holds() {
        return Ok(());
    }
    fs::remove_file(path).map_err(at(path))?;
    // A power cut can leave wrong bytes in the part that was there.
    if resumed {
        to_file(repo, file, path, progress)
    } else {
        Err(PullError::Checksum(file.path.clone()))
    }
}

struct Download<'a> {
    repo: &'a Repo,
    file: &'a RemoteFile,
    path: &'a Path,
    out: File,
    checksum: Checksum<'a>,
    buffer: Vec<u8>,
}

impl Download<'_> {
    /// Hashes what an earlier pull has left, and says whether there was anything.
    fn read_back(&mut self, progress: &mut Progress) -> io::Result<bool> {
        let total = self.out.metadata()?.len();
        if total > 0 {
            progress.begin(format!("checking {}", self.file.path.escape_debug()), total);
        }
        while let count @ 1.. = self.out.read(&mut self.buffer)? {
            self.checksum.add(&self.buffer[..count]);
            progress.update(self.checksum.bytes, total);
        }
        Ok(total > 0)
    }

    fn fetch(&mut self, progress: &mut Progress) -> Result<()> {
        let (repo, file, path) = (self.repo, self.file, self.path);
        let (start, body) = repo.get(file, self.checksum.bytes)?;
        if start != self.checksum.bytes {
            self.out.set_len(0).map_err(at(path))?;
            self.checksum = Checksum::new(file);
        }
        let mut body = body.into_reader().take(file.bytes - start);
        while self.checksum.bytes < file.bytes {
            let count = body
                .read(&mut self.buffer)
                .map_err(|cause| repo.broke_off(file, cause))?;
            if count == 0 {
                return Err(repo.broke_off(file, "it ended early"));
            }
            self.out
                .write_all(&self.buffer[..count])
                .map_err(at(path))?;
            self.checksum.add(&self.buffer[..count]);
            progress.update(self.checksum.bytes, file.bytes);
        }
        Ok(())
    }
}
