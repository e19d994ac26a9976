//! The Unix sockets in the run folder.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, umask};

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another daemon is using {0}. Stop it, or set another `run_dir`")]
    InUse(PathBuf),
    #[error("{0} is in the way, and is not a socket. Move it, or set another `run_dir`")]
    NotASocket(PathBuf),
    #[error("cannot create {0}: {1}. Set `run_dir` to a short path that this user may write to")]
    Io(PathBuf, io::Error),
}

/// Keeps other daemons out of the folder, and removes its sockets when dropped.
pub struct RunDir {
    path: PathBuf,
    sockets: Vec<PathBuf>,
    _lock: File,
}

impl RunDir {
    pub fn claim(path: &Path) -> Result<Self, SocketError> {
        let failed = |error| SocketError::Io(path.into(), error);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(failed)?;
        let lock = File::open(path).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                path: path.into(),
                sockets: Vec::new(),
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => Err(SocketError::InUse(path.into())),
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }

    /// A socket that only this user may open. No other thread may create a file meanwhile.
    pub fn listen(&mut self, name: &str) -> Result<UnixListener, SocketError> {
        let path = self.path.join(name);
        remove_stale(&path)?;
        // Changing the mode afterwards would leave the socket open for a moment.
        let before = umask(Mode::from_bits_truncate(0o177));
        let bound = UnixListener::bind(&path);
        umask(before);
        let failed = |error| SocketError::Io(path.clone(), error);
        let listener = bound.map_err(failed)?;
        self.sockets.push(path.clone());
        listener.set_nonblocking(true).map_err(failed)?;
        Ok(listener)
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        for socket in &self.sockets {
            // One that stays behind is replaced at the next start.
            let _ = fs::remove_file(socket);
        }
    }
}

fn remove_stale(path: &Path) -> Result<(), SocketError> {
    let failed = |error| SocketError::Io(path.into(), error);
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(failed(error)),
        Ok(found) if !found.file_type().is_socket() => Err(SocketError::NotASocket(path.into())),
        Ok(_) => match UnixStream::connect(path) {
            Ok(_) => Err(SocketError::InUse(path.into())),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                fs::remove_file(path).map_err(failed)
            }
            Err(error) => Err(failed(error)),
        },
    }
}
