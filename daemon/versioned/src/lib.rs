//! JSON files that later releases must be able to read: each has a `version`, and is replaced whole.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("its format, {0}, is that of a later berth")]
    Newer(u32),
    #[error("it is damaged: {0}")]
    Damaged(serde_json::Error),
    #[error(transparent)]
    Io(io::Error),
}

/// `None` where there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Option<T>, Unreadable> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }

    let text = match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read.map_err(Unreadable::Io)?,
    };
    match serde_json::from_slice(&text).map_err(Unreadable::Damaged)? {
        Header { version } if version > newest => Err(Unreadable::Newer(version)),
        _ => serde_json::from_slice(&text).map_err(Unreadable::Damaged),
    }
}

/// Replaces the file whole or not at all, by way of a draft in the folder `drafts`, which is on the
/// same file system.
pub fn write(path: &Path, drafts: &Path, content: &impl Serialize) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(drafts)?;
    draft.write_all(&serde_json::to_vec(content)?)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
