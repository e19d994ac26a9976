//! The Unix sockets: those that the service manager passes, or else our own in the run folder.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use berth_api::folders::{API_SOCKET, CONTROL_SOCKET};
use listenfd::ListenFd;
use nix::sys::stat::{Mode, umask};

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another daemon is using {0}. Stop it, or set another `run_dir`")]
    InUse(PathBuf),
    #[error("{0} is in the way, and is not a socket. Move it, or set another `run_dir`")]
    NotASocket(PathBuf),
    #[error("cannot create {0}: {1}. Set `run_dir` to a short path that this user may write to")]
    Io(PathBuf, io::Error),
    #[error(
        "cannot use a socket from the service manager: {0}. Pass only Unix stream sockets; for TCP, set `listen` in the config"
    )]
    Unusable(io::Error),
    #[error(
        "the service manager passed the socket {0:?}. Pass at most one {API_SOCKET} and one {CONTROL_SOCKET}"
    )]
    Unexpected(PathBuf),
}

/// The sockets that the service manager passed, which no child inherits. This changes the
/// environment, so it must come before any thread.
pub fn activated() -> Result<Vec<UnixListener>, SocketError> {
    let mut passed = ListenFd::from_env();
    (0..passed.len())
        .filter_map(|index| passed.take_unix_listener(index).transpose())
        .collect::<Result<_, _>>()
        .map_err(SocketError::Unusable)
}

pub struct Sockets {
    pub api: UnixListener,
    pub control: UnixListener,
    /// Whether the inference socket outlives this process, and keeps clients for the next one.
    pub api_outlives_us: bool,
    /// Where we made a socket ourselves.
    pub run_dir: Option<RunDir>,
}

impl Sockets {
    /// Tells the passed sockets apart by their file names, and makes those that are missing.
    pub fn open(passed: Vec<UnixListener>, folder: &Path) -> Result<Self, SocketError> {
        let (mut api, mut control) = (None, None);
        for socket in passed {
            let address = socket.local_addr().map_err(SocketError::Unusable)?;
            let path = address.as_pathname().unwrap_or(Path::new(""));
            let place = match path.file_name().and_then(|name| name.to_str()) {
                Some(API_SOCKET) if api.is_none() => &mut api,
                Some(CONTROL_SOCKET) if control.is_none() => &mut control,
                _ => return Err(SocketError::Unexpected(path.into())),
            };
            socket
                .set_nonblocking(true)
                .map_err(SocketError::Unusable)?;
            tracing::info!("listening on {}", path.display());
            *place = Some(socket);
        }
        let api_outlives_us = api.is_some();
        let mut run_dir = None;
        let mut or_own = |passed, name| match (passed, &mut run_dir) {
            (Some(socket), _) => Ok(socket),
            (None, Some(claimed)) => RunDir::listen(claimed, name),
            (None, unclaimed) => unclaimed.insert(RunDir::claim(folder)?).listen(name),
        };
        Ok(Self {
            api: or_own(api, API_SOCKET)?,
            control: or_own(control, CONTROL_SOCKET)?,
            api_outlives_us,
            run_dir,
        })
    }
}

/// Keeps other daemons out of the folder, and removes its sockets when dropped.
pub struct RunDir {
    path: PathBuf,
    sockets: Vec<PathBuf>,
    _lock: File,
}

impl RunDir {
    fn claim(path: &Path) -> Result<Self, SocketError> {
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
    fn listen(&mut self, name: &str) -> Result<UnixListener, SocketError> {
        let path = self.path.join(name);
        remove_stale(&path)?;
        // Changing the mode afterwards would leave the socket open for a moment.
        let before = umask(Mode::from_bits_truncate(0o177));
        let bound = UnixListener::bind(&path);
        umask(before);
        let failed = |error| SocketError::Io(path.clone(), error);
        let listener = bound.map_err(failed)?;
        self.sockets.push(path.clone());
        tracing::info!("listening on {}", path.display());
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
