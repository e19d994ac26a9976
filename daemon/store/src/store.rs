//! Pulled models, each in a folder of its name:
//!
//! ```text
//! models/NAME/manifest.json   what the model is, and which folder holds it
//!             files-N/        its shards; each pull makes the next N
//!             partial/ID/     an unfinished pull, for each repository and type
//! ```
//!
//! Replacing the manifest is all that switches from an old model to a new one. Nothing
//! else in these folders is ever deleted, in case a user keeps files there.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_api::StoredModel;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{FileError, ModelFiles};
use berth_versioned::{self as versioned, Unreadable};

const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";
const PARTIAL: &str = "partial";
const FILES: &str = "files-";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{0:?} cannot be a model's name. Use up to 128 letters, digits and any of . _ - : \
         that begin with a letter or digit, and do not end in .gguf"
    )]
    BadName(String),
    #[error("no pulled model is named {0:?}. `ctl list` shows the names")]
    NotFound(String),
    #[error("{0} is being pulled. Wait for that pull to end, or stop it")]
    Busy(String),
    #[error("{} is damaged: {cause}. Pull the model again", path.display())]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error("{} was written by a newer berth. Upgrade berth, or remove the model with `ctl rm`", .0.display())]
    Newer(PathBuf),
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    File(#[from] FileError),
}

/// Names the path in an I/O error.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |cause| StoreError::Io {
        path: path.to_owned(),
        cause,
    }
}

/// Where a model came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub repo: String,
    pub revision: String,
    pub quant: String,
    /// Changes with the files that went in, and not with the rest of the repository.
    pub fingerprint: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u32,
    pub source: Source,
    /// The N of `files-N`.
    generation: u64,
    first_shard: String,
    bytes: u64,
}

impl Manifest {
    fn read(folder: &Path) -> Result<Option<Self>, StoreError> {
        let path = folder.join(MANIFEST);
        versioned::read(&path, VERSION).map_err(|error| match error {
            Unreadable::Newer(_) => StoreError::Newer(path),
            Unreadable::Damaged(cause) => StoreError::Damaged { path, cause },
            Unreadable::Io(cause) => StoreError::Io { path, cause },
        })
    }

    pub fn listing(&self, name: &str, folder: &Path) -> StoredModel {
        StoredModel {
            name: name.to_owned(),
            path: generation_folder(folder, self.generation).join(&self.first_shard),
            repo: self.source.repo.clone(),
            revision: self.source.revision.clone(),
            quant: self.source.quant.clone(),
            bytes: self.bytes,
        }
    }
}

fn generation_folder(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{FILES}{generation}"))
}

#[derive(Clone, Debug)]
pub struct Store {
    models: PathBuf,
}

impl Store {
    /// Touches no file.
    pub fn new(state_dir: impl AsRef<Path>) -> Self {
        Self {
            models: state_dir.as_ref().join("models"),
        }
    }

    /// A good name is safe as a file name, and is never taken for a path or an option.
    pub fn check_name(name: &str) -> Result<(), StoreError> {
        let good = name.len() <= 128
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
            && !name.to_lowercase().ends_with(".gguf");
        good.then_some(())
            .ok_or_else(|| StoreError::BadName(name.to_owned()))
    }

    /// In name order. A model whose manifest cannot be read does not hide the others.
    pub fn list(&self) -> Vec<Result<StoredModel, StoreError>> {
        let mut names = match entries(&self.models) {
            Ok(names) => names,
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => return vec![Err(at(&self.models)(error))],
        };
        names.sort();
        names
            .iter()
            .filter_map(|name| self.get(name).transpose())
            .collect()
    }

    /// Takes any text.
    pub fn get(&self, name: &str) -> Result<Option<StoredModel>, StoreError> {
        if Self::check_name(name).is_err() {
            return Ok(None);
        }
        let folder = self.models.join(name);
        Ok(Manifest::read(&folder)?.map(|manifest| manifest.listing(name, &folder)))
    }

    /// Removes a model, and what an unfinished pull of it has left.
    pub fn remove(&self, name: &str) -> Result<(), StoreError> {
        let folder = self.models.join(name);
        let manifest = folder.join(MANIFEST);
        if Self::check_name(name).is_err() || !(manifest.exists() || folder.join(PARTIAL).exists())
        {
            return Err(StoreError::NotFound(name.to_owned()));
        }
        let locked = self.lock(name)?;
        locked.sweep(|_| false)?;
        remove_folder(&folder.join(PARTIAL))?;
        if manifest.exists() {
            fs::remove_file(&manifest).map_err(at(&manifest))?;
        }
        Ok(())
    }

    /// Whether the path leads to a file of this model, from its last pull or an earlier one.
    pub fn holds(&self, name: &str, path: &Path) -> bool {
        Self::check_name(name).is_ok() && self.generation_of(name, path).is_some()
    }

    fn generation_of(&self, name: &str, path: &Path) -> Option<u64> {
        let [folder, path] = [&self.models.join(name), path].map(fs::canonicalize);
        let within = path.ok()?.strip_prefix(folder.ok()?).ok()?.to_owned();
        within
            .iter()
            .next()?
            .to_str()?
            .strip_prefix(FILES)?
            .parse()
            .ok()
    }

    /// Removes what earlier pulls of a model have stored, unless one of the `named` paths leads there.
    pub fn remove_old(&self, name: &str, named: &[PathBuf]) -> Result<(), StoreError> {
        let locked = self.lock(name)?;
        let Some(current) = locked.manifest()? else {
            return Ok(());
        };
        let named = Vec::from_iter(
            named
                .iter()
                .filter_map(|path| self.generation_of(name, path)),
        );
        locked.sweep(|generation| generation == current.generation || named.contains(&generation))
    }

    pub(crate) fn lock(&self, name: &str) -> Result<LockedFolder, StoreError> {
        Self::check_name(name)?;
        let folder = self.models.join(name);
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let lock = File::open(&folder).map_err(at(&folder))?;
        match lock.try_lock() {
            Err(TryLockError::Error(cause)) => Err(at(&folder)(cause)),
            // The last holder may have removed the folder between the opening and the locking.
            Ok(()) if lock.metadata().map_err(at(&folder))?.nlink() > 0 => Ok(LockedFolder {
                name: name.to_owned(),
                folder,
                lock,
            }),
            _ => Err(StoreError::Busy(name.to_owned())),
        }
    }
}

fn entries(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// The sole right to change what is stored under a name.
pub(crate) struct LockedFolder {
    pub name: String,
    pub folder: PathBuf,
    lock: File,
}

impl LockedFolder {
    pub fn manifest(&self) -> Result<Option<Manifest>, StoreError> {
        Manifest::read(&self.folder)
    }

    /// The folder for work on one repository in one type, which outlasts an interrupted pull.
    pub fn partial(&self, source: &Source) -> Result<PathBuf, StoreError> {
        let id = Sha256::digest(format!("{}:{}", source.repo.to_lowercase(), source.quant));
        let partial = self.folder.join(PARTIAL).join(format!("{id:.16x}"));
        fs::create_dir_all(&partial).map_err(at(&partial))?;
        Ok(partial)
    }

    /// Makes finished files the model, each under its final name. Until they have been read back
    /// as a whole model, the old one stays. Its files stay until [`Store::remove_old`].
    pub fn install(
        &self,
        files: &[(PathBuf, String)],
        source: Source,
    ) -> Result<StoredModel, StoreError> {
        let partial = self.partial(&source)?;
        let generation = self.generations()?.into_iter().max().unwrap_or(0) + 1;
        let folder = generation_folder(&self.folder, generation);
        let discard = |_: &StoreError| drop(fs::remove_dir_all(&folder));
        let model = gather(files, &folder).inspect_err(discard)?;
        let first_shard = model.path().file_name().unwrap_or_default();
        let manifest = Manifest {
            version: VERSION,
            source,
            generation,
            first_shard: first_shard.to_string_lossy().into_owned(),
            bytes: model.bytes(),
        };

        let path = self.folder.join(MANIFEST);
        versioned::write(&path, &partial, &manifest)
            .map_err(at(&path))
            .inspect_err(discard)?;
        self.lock.sync_all().map_err(at(&self.folder))?;
        remove_folder(&partial)?;
        Ok(manifest.listing(&self.name, &self.folder))
    }

    fn generations(&self) -> Result<Vec<u64>, StoreError> {
        let names = entries(&self.folder).map_err(at(&self.folder))?;
        Ok(names
            .iter()
            .filter_map(|name| name.strip_prefix(FILES)?.parse().ok())
            .collect())
    }

    /// A worker that has a removed file mapped keeps it until it exits.
    fn sweep(&self, stays: impl Fn(u64) -> bool) -> Result<(), StoreError> {
        let mut old = self
            .generations()?
            .into_iter()
            .filter(|&generation| !stays(generation));
        old.try_for_each(|generation| remove_folder(&generation_folder(&self.folder, generation)))
    }
}

fn remove_folder(folder: &Path) -> Result<(), StoreError> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(at(folder)(error)),
        _ => Ok(()),
    }
}

fn gather(files: &[(PathBuf, String)], folder: &Path) -> Result<ModelFiles, StoreError> {
    let sync = |path: &Path| {
        File::open(path)
            .and_then(|file| file.sync_all())
            .map_err(at(path))
    };
    // Syncing takes long, and a pull that is interrupted then must find its files to resume.
    files.iter().try_for_each(|(path, _)| sync(path))?;
    fs::create_dir(folder).map_err(at(folder))?;
    for (path, name) in files {
        fs::rename(path, folder.join(name)).map_err(at(path))?;
    }
    sync(folder)?;
    Ok(ModelFiles::open(folder.join(&files[0].1))?)
}

impl Drop for LockedFolder {
    /// Only empty folders go, so a pull that stored nothing leaves nothing.
    fn drop(&mut self) {
        let partial = self.folder.join(PARTIAL);
        entries(&partial)
            .into_iter()
            .flatten()
            .for_each(|id| drop(fs::remove_dir(partial.join(id))));
        let _ = fs::remove_dir(partial);
        let _ = fs::remove_dir(&self.folder);
        // Closing is not enough while a child that is being started holds a copy of the descriptor.
        let _ = self.lock.unlock();
    }
}
