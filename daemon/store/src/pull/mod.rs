//! Fetches a repository's GGUF into the store, or imports its safetensors.

mod choose;
mod download;
mod error;
mod hub;
mod progress;

use std::fs;
use std::path::{Path, PathBuf};

use berth_api::{HubEnv, PullProgress, PullRequest, StoredModel};
use sha2::{Digest, Sha256};

pub use error::PullError;

use crate::import::{self, Import, Precision};
use crate::store::{LockedFolder, Source, at};
use crate::{ModelFiles, Store, StoreError};
use choose::{DEFAULT_QUANT, Gguf};
use error::Result;
use hub::{RemoteFile, Repo};
use progress::Progress;

/// What an import needs of the engine.
pub trait Quantizer {
    /// Refuses a name that [`Quantizer::quantize`] would, before anything large is fetched.
    fn check(&self, quant: &str) -> Result<(), String>;
    fn quantize(&self, input: &Path, output: &Path, quant: &str) -> Result<(), String>;
}

/// Blocks until the model is stored. The process may be killed at any point: the same pull goes
/// on from there. `own_env` supplies variables that the request leaves out.
pub fn pull(
    store: &Store,
    request: &PullRequest,
    own_env: &HubEnv,
    quantizer: &dyn Quantizer,
    report: &mut dyn FnMut(PullProgress),
) -> Result<StoredModel> {
    hub::check_repo_name(&request.repo)?;
    let name = request.name.clone();
    let locked = store.lock(&name.unwrap_or_else(|| default_name(&request.repo)))?;
    let repo = Repo::open(&request.repo, &request.env, own_env)?;
    let quant = request.quant.as_deref();
    let mut pull = Pull {
        locked,
        repo: &repo,
        replace: request.name.is_some(),
        progress: Progress::new(report),
    };

    let ggufs = choose::ggufs(&repo.files);
    if let Some(gguf) = choose::choose(&repo.name, &ggufs, quant)? {
        return pull.gguf(gguf);
    }
    let quant = quant.unwrap_or(DEFAULT_QUANT);
    let no_match = || choose::no_match(&repo.name, &ggufs, quant);
    let is_safetensors = |file: &RemoteFile| file.path.ends_with(".safetensors");
    if !repo.files.iter().any(is_safetensors) {
        return Err(no_match());
    }
    match pull.safetensors(&quant.to_uppercase(), quantizer) {
        Err(PullError::Import { .. }) if !ggufs.is_empty() => Err(no_match()),
        outcome => outcome,
    }
}

fn default_name(repo: &str) -> String {
    let name = repo.rsplit('/').next().unwrap_or(repo).to_lowercase();
    ["-gguf", "_gguf", ".gguf"]
        .iter()
        .find_map(|end| name.strip_suffix(end))
        .unwrap_or(&name)
        .to_owned()
}

struct Pull<'a> {
    locked: LockedFolder,
    repo: &'a Repo,
    /// Whether another model under this name may be replaced.
    replace: bool,
    progress: Progress<'a>,
}

impl<'a> Pull<'a> {
    fn gguf(&mut self, gguf: &Gguf) -> Result<StoredModel> {
        gguf.check_shards(&self.repo.name)?;
        let source = self.source(&gguf.quant, &gguf.shards, "");
        if let Some(model) = self.already_stored(&source)? {
            return Ok(model);
        }
        let paths = self.download(&source, &gguf.shards, 0)?;
        let names = gguf.shards.iter().map(|shard| shard.file_name().to_owned());
        let files: Vec<_> = paths.into_iter().zip(names).collect();
        self.install(&files, source)
    }

    fn safetensors(&mut self, quant: &str, quantizer: &dyn Quantizer) -> Result<StoredModel> {
        let repo = self.repo;
        let refusal = |cause| PullError::import(&repo.name, cause);
        let mut inputs: Vec<_> = import::DOCUMENTS
            .iter()
            .filter_map(|name| repo.file(name))
            .collect();
        let documents = inputs
            .iter()
            .map(|file| Ok((file.path.clone(), download::in_memory(repo, file)?)));
        let import = Import::new(&repo.name, documents.collect::<Result<_>>()?).map_err(refusal)?;
        quantizer.check(quant).map_err(PullError::Engine)?;
        let weights = import
            .weight_files
            .iter()
            .map(|name| repo.file(name).ok_or_else(|| import::missing(name)));
        let weights: Vec<_> = weights.collect::<Result<_, _>>().map_err(refusal)?;

        inputs.extend(&weights);
        let source = self.source(quant, &inputs, import::CONVERTER_VERSION);
        if let Some(model) = self.already_stored(&source)? {
            return Ok(model);
        }
        let precision = Precision::named(quant);
        let bytes: u64 = weights.iter().map(|file| file.bytes).sum();
        // Beside the downloads come the converted file and, at most as large, the quantised one.
        let room = if precision.is_some_and(|precision| precision != Precision::F32) {
            bytes
        } else {
            2 * bytes
        };
        let paths = self.download(&source, &weights, room)?;

        let partial = self.locked.partial(&source)?;
        let (converted, quantised) = (partial.join("converted"), partial.join("quantised"));
        let mut make = || {
            self.progress.begin("converting to GGUF".into(), 0);
            let mut advance = |done, total| self.progress.update(done, total);
            let kept = format!("; `ctl rm {}` discards the download", self.locked.name);
            import
                .convert(&paths, precision, &converted, &mut advance)
                .map_err(|cause| refusal(cause.with(&kept)))?;
            if precision.is_some() {
                return Ok(converted.clone());
            }
            self.progress.begin(format!("quantising to {quant}"), 0);
            quantizer
                .quantize(&converted, &quantised, quant)
                .map_err(PullError::Engine)?;
            Ok(quantised.clone())
        };
        // Only downloads can be resumed, so the rest gives its room back.
        let made: Result<_> = make().inspect_err(|_| {
            [&converted, &quantised]
                .iter()
                .for_each(|path| drop(fs::remove_file(path)))
        });
        let name = format!("{}-{quant}.gguf", default_name(&repo.name));
        self.install(&[(made?, name)], source)
    }

    fn source(&self, quant: &str, files: &[&RemoteFile], converter: &str) -> Source {
        let mut hash = Sha256::new_with_prefix(converter);
        files.iter().for_each(|file| hash.update(file.key()));
        Source {
            repo: self.repo.name.clone(),
            revision: self.repo.revision.clone(),
            quant: quant.to_owned(),
            fingerprint: format!("{:x}", hash.finalize()),
        }
    }

    fn already_stored(&self, source: &Source) -> Result<Option<StoredModel>> {
        let manifest = match self.locked.manifest() {
            Ok(None) | Err(StoreError::Damaged { .. }) => return Ok(None),
            Ok(Some(manifest)) => manifest,
            Err(error) => return Err(error.into()),
        };
        let model = manifest.listing(&self.locked.name, &self.locked.folder);
        let same = model.repo.eq_ignore_ascii_case(&source.repo) && model.quant == source.quant;
        if !same && !self.replace {
            return Err(PullError::NameTaken(Box::new(model)));
        }
        let current = same && manifest.source.fingerprint == source.fingerprint;
        Ok((current && ModelFiles::open(&model.path).is_ok()).then_some(model))
    }

    /// `room` is what the steps after the download will write.
    fn download(
        &mut self,
        source: &Source,
        files: &[&RemoteFile],
        room: u64,
    ) -> Result<Vec<PathBuf>> {
        let partial = self.locked.partial(source)?;
        let paths: Vec<_> = files.iter().map(|file| partial.join(file.key())).collect();
        // A key is a checksum, and a conversion to another type may have fetched the same file.
        let all = partial.parent().expect("it is one of several");
        let beside = fs::read_dir(all).map_err(at(all))?.flatten();
        for folder in beside.map(|entry| entry.path()).chain([all.to_owned()]) {
            for (file, path) in files.iter().zip(&paths).filter(|(_, path)| !path.exists()) {
                let _ = fs::rename(folder.join(file.key()), path);
            }
        }
        // The others are of an earlier revision of these very files.
        for entry in fs::read_dir(&partial).map_err(at(&partial))? {
            let path = entry.map_err(at(&partial))?.path();
            if !paths.contains(&path) {
                fs::remove_file(&path).map_err(at(&path))?;
            }
        }
        let have = |path: &PathBuf| fs::metadata(path).map_or(0, |file| file.len());
        let to_come = files
            .iter()
            .zip(&paths)
            .map(|(file, path)| file.bytes.saturating_sub(have(path)));
        check_room(&partial, to_come.fold(room, u64::saturating_add))?;
        for (file, path) in files.iter().zip(&paths) {
            download::to_file(self.repo, file, path, &mut self.progress)?;
        }
        Ok(paths)
    }

    fn install(&mut self, files: &[(PathBuf, String)], source: Source) -> Result<StoredModel> {
        self.progress.begin("storing".into(), 0);
        self.locked
            .install(files, source)
            .map_err(|error| match error {
                StoreError::File(error) => PullError::BadFile {
                    repo: self.repo.name.clone(),
                    error: error.without_folder(),
                },
                error => error.into(),
            })
    }
}

fn check_room(folder: &Path, needed: u64) -> Result<()> {
    let disk = nix::sys::statvfs::statvfs(folder).map_err(|error| at(folder)(error.into()))?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    // Some network file systems report no size at all.
    if disk.blocks() > 0 && needed > free {
        return Err(PullError::NoRoom {
            folder: folder.to_owned(),
            needed,
            free,
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_larger_than_the_disk_is_refused() {
        let folder = std::env::temp_dir();
        check_room(&folder, 1).unwrap();
        let error = check_room(&folder, 1 << 60).unwrap_err().to_string();
        assert!(
            error.contains("needs 1.0 EiB") && error.contains("state_dir"),
            "{error}"
        );
    }
}
