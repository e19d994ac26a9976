//! Why a pull fails.

use std::path::PathBuf;

use berth_api::StoredModel;
use bytesize::ByteSize;

use crate::import::ImportError;
use crate::{FileError, StoreError};

pub type Result<T, E = PullError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error(
        "{0:?} is not a repository. Give OWNER/NAME or OWNER/NAME:QUANT, such as ggml-org/gpt-oss-20b-GGUF"
    )]
    BadRepo(String),
    /// Never holds the value, which may be secret.
    #[error("{0} must be {1}")]
    BadVariable(&'static str, &'static str),
    #[error(
        "{host} refuses {what} (HTTP {status}). Check the name. For a private or gated repository, \
         accept its terms on its page and set HF_TOKEN to a token that may read it"
    )]
    Refused {
        host: String,
        what: String,
        status: u16,
    },
    /// May pass by itself.
    #[error(
        "cannot fetch {what} from {host}: {cause}. Check the network, HF_ENDPOINT, the proxy \
         variables and the system's certificates, then pull again; a download goes on where it stopped"
    )]
    Network {
        host: String,
        what: String,
        cause: String,
    },
    #[error("{host} gave an answer for {what} that berth cannot use: {cause}. Check HF_ENDPOINT")]
    BadAnswer {
        host: String,
        what: String,
        cause: String,
    },
    #[error(
        "{0:?} arrived with another checksum than the repository lists, and was discarded. Pull again"
    )]
    Checksum(String),
    #[error("{0} has no GGUF or safetensors model. Pull a GGUF repository")]
    NoModel(String),
    #[error("{repo} has no GGUF for {quant:?}. Pull {repo}:QUANT with one of: {offered}")]
    NoSuchQuant {
        repo: String,
        quant: String,
        offered: String,
    },
    #[error("{repo} has several models that match. Pull {repo}:FILE with one of: {files}")]
    Ambiguous { repo: String, files: String },
    #[error("{repo} lacks the shard {shard:?}. Pull another quantisation or repository")]
    MissingShard { repo: String, shard: String },
    #[error(
        "{repo} itself holds a file that berth cannot use, so try another quantisation or repository: {error}"
    )]
    BadFile { repo: String, error: FileError },
    #[error(
        "{name} already names {repo}:{quant}. Give the new model a name of its own with --name, \
         or replace the old one with --name {name}",
        name = .0.name, repo = .0.repo, quant = .0.quant
    )]
    NameTaken(Box<StoredModel>),
    #[error(
        "the pull needs {} in {}, where {} is free. Make room, or move `state_dir`",
        ByteSize(*needed), folder.display(), ByteSize(*free)
    )]
    NoRoom {
        folder: PathBuf,
        needed: u64,
        free: u64,
    },
    #[error(
        "berth cannot import {repo}: {reason}. Pull a GGUF repository of this model instead; see \
         https://huggingface.co/models?library=gguf&other=base_model:quantized:{repo}"
    )]
    Import { repo: String, reason: String },
    #[error("{0}")]
    Engine(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl PullError {
    pub(super) fn import(repo: &str, error: ImportError) -> Self {
        match error {
            ImportError::Refused(reason) => Self::Import {
                repo: repo.to_owned(),
                reason,
            },
            ImportError::Store(error) => error.into(),
        }
    }
}
