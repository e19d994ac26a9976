//! Starts a copy of this process for a socket that another process has passed to it.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::ForkResult;

pub fn pass_socket(through: &UnixStream, socket: UnixStream) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(&[socket.as_raw_fd()])];
    sendmsg::<()>(
        through.as_raw_fd(),
        &[IoSlice::new(&[0])],
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

pub fn take_socket(through: &UnixStream) -> io::Result<UnixStream> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(
        through.as_raw_fd(),
        &mut parts,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(passed)) => {
            // SAFETY: the kernel has just made this descriptor for us, and nothing else knows it.
            Ok(unsafe { UnixStream::from_raw_fd(passed[0]) })
        }
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Runs `work` in a copy of this process, which must have no other thread. The copy ends as soon as
/// the socket's other end is closed, whatever it is doing. Nobody need wait for it.
pub fn fork(socket: UnixStream, work: impl FnOnce(&UnixStream)) -> io::Result<()> {
    wait_until_alone()?;
    // SAFETY: ignoring a signal runs no code. With no other thread, the copy holds no one's lock.
    let side = unsafe {
        signal(Signal::SIGCHLD, SigHandler::SigIgn)?;
        nix::unistd::fork()?
    };
    if let ForkResult::Parent { .. } = side {
        return Ok(());
    }
    // If the host runs out of memory, this is what to kill. It leaves no core, which would hold prompts.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let _ = nix::sys::prctl::set_dumpable(false);
    thread::scope(|scope| {
        let watch = || {
            // A hang-up is reported unasked.
            while poll(
                &mut [PollFd::new(socket.as_fd(), PollFlags::empty())],
                PollTimeout::NONE,
            ) != Ok(1)
            {}
            exit()
        };
        if thread::Builder::new().spawn_scoped(scope, watch).is_ok() {
            work(&socket);
        }
        exit()
    })
}

fn exit() -> ! {
    // SAFETY: it only ends the process, without the handlers that another thread could upset.
    unsafe { libc::_exit(0) }
}

/// A thread is listed for a moment after it has been joined.
fn wait_until_alone() -> io::Result<()> {
    for _ in 0..1000 {
        if fs::read_dir("/proc/self/task")?.count() == 1 {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other(
        "a process with several threads cannot fork",
    ))
}
