//! `berthd lend`: lets in those who may borrow the device, and hands them to the engine.

use std::error::Error;
use std::ffi::CString;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;
use std::{fs, io, thread};

use nix::unistd::{Group, Uid, User, geteuid, getgrouplist};

/// Its members can do as much through the control socket.
const CONTROL_GROUP: &str = "berth-control";
/// The packaged daemon's.
const SERVICE_USER: &str = "berth";
/// The engine serves one at a time.
const WAITING: usize = 16;
const RETRY: Duration = Duration::from_millis(50);

pub fn run(
    listen: SocketAddr,
    device: Option<&str>,
    threads: Option<u32>,
) -> Result<(), Box<dyn Error>> {
    if !listen.ip().is_loopback() {
        return Err(format!(
            "{listen} is not a loopback address, and whoever reaches a lent device can run code on \
             this host. Listen on 127.0.0.1:{}, and come from other hosts through an SSH tunnel",
            listen.port()
        )
        .into());
    }
    let (admitted, clients) = mpsc::sync_channel(WAITING);
    // The mode of such a socket says who may open it.
    for socket in berth_supervisor::activated()? {
        socket.set_nonblocking(false)?;
        admit(admitted.clone(), move || Ok(socket.accept()?.0.into()));
    }
    let port = TcpListener::bind(listen)
        .map_err(|error| format!("cannot listen on {listen}: {error}. Is the port taken?"))?;
    let number = port.local_addr()?.port();
    admit(admitted, move || {
        let (client, _) = port.accept()?;
        match peer_user(&client)? {
            user if may_borrow(user) => Ok(client.into()),
            user => Err(io::Error::other(format!(
                "user {user} is not this one, root, or in the group {CONTROL_GROUP}"
            ))),
        }
    });
    berth_worker::lend(number, clients, device, threads)?;
    Ok(())
}

fn admit(admitted: SyncSender<OwnedFd>, next: impl Fn() -> io::Result<OwnedFd> + Send + 'static) {
    thread::spawn(move || {
        loop {
            match next() {
                Ok(client) => drop(admitted.send(client)),
                Err(error) => {
                    tracing::warn!("a connection was turned away: {error}");
                    // Such as when no descriptor is left.
                    error.raw_os_error().inspect(|_| thread::sleep(RETRY));
                }
            }
        }
    });
}

fn may_borrow(user: Uid) -> bool {
    let by_name = || {
        let User { name, gid, .. } = User::from_uid(user).ok()??;
        let is_member = |group: Group| {
            Some(
                getgrouplist(&CString::new(&*name).ok()?, gid)
                    .ok()?
                    .contains(&group.gid),
            )
        };
        Some(name == SERVICE_USER || is_member(Group::from_name(CONTROL_GROUP).ok()??)?)
    };
    user.is_root() || user == geteuid() || by_name() == Some(true)
}

/// The owner of the socket at the other end of a loopback connection.
fn peer_user(client: &TcpStream) -> io::Result<Uid> {
    let ends = [client.peer_addr()?, client.local_addr()?];
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"]
        .into_iter()
        .filter_map(|table| fs::read_to_string(table).ok());
    let found = tables
        .into_iter()
        .find_map(|table| table.lines().find_map(|row| owner(row, ends)));
    found.ok_or_else(|| io::Error::other("it has closed, or does not come from this host"))
}

/// Only of an open socket: the kernel lists one that has been closed as root's.
fn owner(row: &str, ends: [SocketAddr; 2]) -> Option<Uid> {
    const ESTABLISHED: &str = "01";
    let [_, local, remote, ESTABLISHED, _, _, _, user, _, inode, ..] =
        Vec::from_iter(row.split_whitespace())[..]
    else {
        return None;
    };
    let is_at =
        |listed, end: SocketAddr| address(listed) == Some((end.ip().to_canonical(), end.port()));
    (is_at(local, ends[0]) && is_at(remote, ends[1]) && inode != "0")
        .then_some(Uid::from_raw(user.parse().ok()?))
}

/// The kernel prints each four bytes of an address as a number of the host's byte order.
fn address(listed: &str) -> Option<(IpAddr, u16)> {
    let (host, port) = listed.split_once(':')?;
    let words = (0..host.len())
        .step_by(8)
        .map(|at| u32::from_str_radix(host.get(at..at + 8)?, 16).ok());
    let bytes = Vec::from_iter(
        words
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flat_map(u32::to_ne_bytes),
    );
    let host = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some((
        host.ok()?.to_canonical(),
        u16::from_str_radix(port, 16).ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_known_only_while_its_socket_is_open() {
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(port.local_addr().unwrap()).unwrap();
        let (accepted, _) = port.accept().unwrap();
        assert_eq!(peer_user(&accepted).unwrap(), geteuid());
        drop(client);
        assert!(peer_user(&accepted).is_err());
    }
}
