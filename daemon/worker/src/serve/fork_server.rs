//! The worker's end of its fork server.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use berth_protocol::{Job, JobReply};

use crate::Error;
use crate::wire::{self, Needs, Order};

pub struct ForkServer {
    /// With what the server has been told to keep.
    socket: Mutex<(UnixStream, Needs)>,
}

impl ForkServer {
    /// It builds its tokenizer while the worker loads, and ends with the calling thread.
    pub fn start(path: &Path) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let job = serde_json::to_string(&Job::ForkServer(path.into()))?;
        writeln!(ours, "{job}")?;
        Command::new("/proc/self/exe")
            .arg0("berthd")
            .arg("child")
            // The worker's huge pages would make each first write after a fork copy two megabytes.
            .env_remove("GLIBC_TUNABLES")
            .stdin(OwnedFd::from(theirs))
            // The last words of a sandbox could quote a prompt.
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self {
            socket: Mutex::new((ours, Needs::default())),
        })
    }

    pub fn wait_until_ready(&mut self) -> Result<(), Error> {
        let (socket, _) = self.socket.get_mut().expect("a panic aborts");
        match wire::receive::<JobReply<()>>(socket)
            .map_err(Error::ForkServer)?
            .0
        {
            JobReply::Failed(cause) => Err(berth_ggml::Error(cause).into()),
            _ => Ok(()),
        }
    }

    /// Starts a sandbox, whose end of a socket pair this is.
    pub fn fork(&self, socket: UnixStream) -> Result<(), Error> {
        let (server, _) = &*self.socket.lock().expect("a panic aborts");
        let sent = wire::send(server, &Order::Fork, &[]);
        sent.and_then(|()| berth_sandbox::pass_socket(server, socket))
            .map_err(Error::ForkServer)
    }

    pub fn keep(&self, needs: Needs) {
        let (server, kept) = &mut *self.socket.lock().expect("a panic aborts");
        let all = Needs {
            template: needs.template.or(kept.template.clone()),
            token_trie: needs.token_trie || kept.token_trie,
        };
        if all != *kept {
            // If the server has gone, the next fork says so.
            let _ = wire::send(server, &Order::Keep(all.clone()), &[]);
            *kept = all;
        }
    }
}
