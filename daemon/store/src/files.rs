//! A model on disk: one GGUF file, or several shards.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::gguf::{
    Header, HeaderError, Metadata, SPLIT_COUNT, SPLIT_INDEX, SPLIT_TENSORS, Tensor, shard_suffix,
};

#[derive(Debug, thiserror::Error)]
#[error("{} {cause}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    cause: Cause,
}

impl FileError {
    /// For a file that no longer lies there.
    pub(crate) fn without_folder(self) -> Self {
        self.cause
            .at(Path::new(self.path.file_name().unwrap_or_default()))
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("does not exist. Check the path, or get the model with `ctl pull`")]
    Missing,
    #[error(
        "cannot be read: permission denied. The user that runs berthd needs to read it, and to enter each folder above it"
    )]
    Denied,
    #[error("is a folder. Give the path of a GGUF file")]
    Folder,
    #[error("is not a regular file. Give the path of a GGUF file")]
    Special,
    #[error("is missing: it is shard {number} of {count}. Put all shards in one folder")]
    MissingShard { number: u64, count: u64 },
    #[error(
        "is one of several shards, which are found by name. Give it back a name that ends in {0:?}"
    )]
    Renamed(String),
    #[error("does not belong with the other shards: {0}. Download them all again")]
    Foreign(String),
    #[error("holds a second tensor named {0:?}. Download it again")]
    Repeated(String),
    #[error("holds no tensors, so it is not a model")]
    NoTensors,
    #[error(transparent)]
    Header(#[from] HeaderError),
}

impl Cause {
    fn at(self, path: &Path) -> FileError {
        FileError {
            path: path.to_owned(),
            cause: self,
        }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::PermissionDenied => Self::Denied,
            _ => Self::Header(error.into()),
        }
    }
}

/// The headers of a model whose shards are all there and all whole.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    shards: Vec<PathBuf>,
    header_bytes: Vec<u64>,
    metadata: Metadata,
    vocabulary: Option<u64>,
    tensors: Vec<Tensor>,
    stamp: Stamp,
}

impl ModelFiles {
    /// Takes any shard. Links are left as they are, since shards are found by their names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let given = read_shard(path).map_err(|cause| cause.at(path))?;
        let (count, stem) = shard_names(path, &given.0.metadata).map_err(|cause| cause.at(path))?;
        let mut given = Some(given);
        let mut model = Self {
            shards: Vec::new(),
            header_bytes: Vec::new(),
            metadata: Metadata::default(),
            vocabulary: None,
            tensors: Vec::new(),
            stamp: Stamp(Vec::new()),
        };
        let mut names = HashSet::new();
        for index in 0..count {
            let shard = match stem {
                Some(stem) => format!("{stem}{}", shard_suffix(index, count)).into(),
                None => path.to_owned(),
            };
            let read = given
                .take_if(|_| shard == path)
                .map_or_else(|| read_shard(&shard), Ok);
            let (header, state) = read.map_err(|cause| match cause {
                Cause::Missing => Cause::MissingShard {
                    number: index + 1,
                    count,
                }
                .at(&shard),
                cause => cause.at(&shard),
            })?;
            // The engine takes the number of shards from the first alone.
            let counts_otherwise = index == 0 && header.metadata.u64(SPLIT_COUNT) != Some(count);
            if count > 1 && (counts_otherwise || header.metadata.u64(SPLIT_INDEX) != Some(index)) {
                return Err(
                    Cause::Foreign(format!("it is not shard {} of {count}", index + 1)).at(&shard),
                );
            }
            if let Some(tensor) = header
                .tensors
                .iter()
                .find(|tensor| !names.insert(tensor.name.clone()))
            {
                return Err(Cause::Repeated(tensor.name.clone()).at(&shard));
            }
            model.add(shard, header, state);
        }
        let found = model.tensors.len() as u64;
        match model.metadata.u64(SPLIT_TENSORS) {
            Some(listed) if count > 1 && listed != found => Err(Cause::Foreign(format!(
                "it lists {listed} tensors, and they hold {found}"
            ))
            .at(model.path())),
            _ if found == 0 => Err(Cause::NoTensors.at(path)),
            _ => Ok(model),
        }
    }

    fn add(&mut self, path: PathBuf, header: Header, state: FileState) {
        let shard = self.shards.len();
        if shard == 0 {
            (self.metadata, self.vocabulary) = (header.metadata, header.vocabulary);
        }
        self.tensors.extend(
            header
                .tensors
                .into_iter()
                .map(|tensor| Tensor { shard, ..tensor }),
        );
        self.header_bytes.push(header.bytes);
        self.stamp.0.push((path.clone(), state));
        self.shards.push(path);
    }

    /// The first shard, which is the one that the engine opens.
    pub fn path(&self) -> &Path {
        &self.shards[0]
    }

    pub fn shards(&self) -> &[PathBuf] {
        &self.shards
    }

    /// Without the tokenizer's arrays.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// How many tokens the tokenizer lists.
    pub fn vocabulary(&self) -> Option<u64> {
        self.vocabulary
    }

    /// Of all shards, in the files' order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// The length of all shards together.
    pub fn bytes(&self) -> u64 {
        self.stamp.0.iter().map(|(_, state)| state.length).sum()
    }

    pub fn stamp(&self) -> &Stamp {
        &self.stamp
    }

    /// 32 hex digits that a copy or a renamed file shares, and another model does not.
    ///
    /// Stored heat is filed under this key, so any change to it costs users their warm start.
    pub fn content_key(&self) -> Result<String, FileError> {
        let mut hash = Sha256::new();
        for (shard, path) in self.shards.iter().enumerate() {
            self.sample(shard, &mut hash)
                .map_err(|error| Cause::from(error).at(path))?;
        }
        Ok(format!("{:.32x}", hash.finalize()))
    }

    /// Fine-tunes share their header, so samples of tensors count too. They are few, since each
    /// costs a seek, and a prime stride keeps them from all falling on one kind of tensor.
    fn sample(&self, shard: usize, hash: &mut Sha256) -> io::Result<()> {
        const SAMPLE_BYTES: u64 = 4096;
        let stride = if self.tensors.len() > 256 { 7 } else { 1 };
        let tensors = self
            .tensors
            .iter()
            .step_by(stride)
            .filter(|tensor| tensor.shard == shard);
        let ranges = tensors.map(|tensor| {
            let bytes = tensor.bytes.min(SAMPLE_BYTES);
            (tensor.offset + (tensor.bytes - bytes) / 2, bytes)
        });
        let file = File::open(&self.shards[shard])?;
        for (offset, bytes) in [(0, self.header_bytes[shard])].into_iter().chain(ranges) {
            let mut sample = vec![0; bytes as usize];
            file.read_exact_at(&mut sample, offset)?;
            hash.update(sample);
        }
        Ok(())
    }
}

fn read_shard(path: &Path) -> Result<(Header, FileState), Cause> {
    // Looked at before it is opened, as opening a pipe would block.
    let found = fs::metadata(path)?;
    if !found.is_file() {
        return Err(if found.is_dir() {
            Cause::Folder
        } else {
            Cause::Special
        });
    }
    Ok((
        Header::read(File::open(path)?, found.len())?,
        FileState::of(&found),
    ))
}

/// How many shards there are and, if several, what their paths begin with.
fn shard_names<'p>(path: &'p Path, metadata: &Metadata) -> Result<(u64, Option<&'p str>), Cause> {
    let count = metadata.u64(SPLIT_COUNT).unwrap_or(1);
    if count <= 1 {
        return Ok((1, None));
    }
    let index = metadata.u64(SPLIT_INDEX).unwrap_or(0);
    if index >= count || count > u16::MAX.into() {
        return Err(HeaderError::Damaged(format!(
            "its place among {count} shards is given as {index}"
        ))
        .into());
    }
    let suffix = shard_suffix(index, count);
    let stem = path
        .to_str()
        .and_then(|path| path.strip_suffix(&suffix))
        .ok_or(Cause::Renamed(suffix))?;
    Ok((count, Some(stem)))
}

/// How a model's files stood when it was opened.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stamp(Vec<(PathBuf, FileState)>);

impl Stamp {
    /// A shard whose path now leads to other content, or to none.
    pub fn changed_shard(&self) -> Option<&Path> {
        let changed = self.0.iter().find(|(path, state)| {
            !fs::metadata(path).is_ok_and(|now| FileState::of(&now) == *state)
        });
        changed.map(|(path, _)| path.as_path())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct FileState {
    inode: (u64, u64),
    length: u64,
    modified: (i64, i64),
}

impl FileState {
    fn of(file: &fs::Metadata) -> Self {
        Self {
            inode: (file.dev(), file.ino()),
            length: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::{TensorShape, TensorType, write_sparse};

    /// Its name says that there are `named` shards, and its header that there are `claimed`.
    fn shard(folder: &Path, index: u64, named: u64, claimed: u64) -> PathBuf {
        let mut metadata = Metadata::default();
        metadata.set(SPLIT_INDEX, index);
        metadata.set(SPLIT_COUNT, claimed);
        let tensor = TensorShape {
            name: index.to_string(),
            kind: TensorType::F32,
            dims: vec![1],
        };
        let path = folder.join(shard_suffix(index, named));
        write_sparse(&File::create(&path).unwrap(), &metadata, &[tensor]).unwrap();
        path
    }

    #[test]
    fn a_first_shard_that_counts_the_shards_differently_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let second = shard(folder.path(), 1, 2, 2);
        for claimed in [0, 1, 3] {
            let first = shard(folder.path(), 0, 2, claimed);
            let error = ModelFiles::open(&second).unwrap_err();
            assert!(error.to_string().contains("not shard 1 of 2"), "{error}");
            assert_eq!(error.path, first);
        }
        shard(folder.path(), 0, 2, 2);
        assert_eq!(ModelFiles::open(&second).unwrap().shards().len(), 2);
    }

    #[test]
    fn a_claim_of_many_shards_ends_at_the_first_that_is_missing() {
        let folder = tempfile::tempdir().unwrap();
        let error = ModelFiles::open(shard(folder.path(), 0, 65535, 65535)).unwrap_err();
        assert!(error.to_string().contains("shard 2 of 65535"), "{error}");
    }
}
