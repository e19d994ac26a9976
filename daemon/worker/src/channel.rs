//! The child's end of its socket to the supervisor.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_protocol::WorkerEvent;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Inbox(BufReader<UnixStream>);

#[derive(Clone)]
pub struct Outbox {
    socket: Arc<UnixStream>,
    /// Held for a whole line.
    turn: Arc<Mutex<()>>,
}

pub fn open() -> io::Result<(Inbox, Outbox)> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    Ok((
        Inbox(BufReader::new(socket.try_clone()?)),
        Outbox {
            socket: Arc::new(socket),
            turn: Arc::default(),
        },
    ))
}

/// Ends the process without running exit handlers, since other threads
/// may be inside the engine.
pub fn kill_self() -> ! {
    let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
    std::process::abort()
}

impl Inbox {
    /// Ends the process when the socket closes.
    pub fn line(&mut self) -> Vec<u8> {
        let mut line = Vec::new();
        if !matches!(self.0.read_until(b'\n', &mut line), Ok(1..)) {
            kill_self();
        }
        line
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> T {
        serde_json::from_slice(&self.line()).unwrap_or_else(|error| {
            // The error's text could quote a prompt.
            tracing::error!(
                "the supervisor sent a line that is wrong at column {}",
                error.column()
            );
            kill_self()
        })
    }
}

impl Outbox {
    /// Ends the process when the socket has closed.
    pub fn send(&self, message: &impl Serialize) {
        let mut line = serde_json::to_vec(message).expect("the protocol's types serialise");
        line.push(b'\n');
        let _turn = self.turn.lock();
        if self.socket.as_ref().write_all(&line).is_err() {
            kill_self();
        }
    }

    /// Sends a worker's event. A failure ends the process, from whichever thread it comes.
    pub fn report(&self, event: WorkerEvent) {
        self.send(&event);
        if let WorkerEvent::Failed(_) = event {
            kill_self();
        }
    }

    /// Waits this long, and ends the process if the socket closes.
    pub fn watch(&self, time: Duration) {
        // A hang-up is reported unasked.
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::empty())];
        if poll(&mut socket, time.as_millis() as u16) == Ok(1) {
            kill_self();
        }
    }
}
