//! `berthd lend`, and the way to it from a socket that the service manager holds.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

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
    // The engine listens on TCP alone, which a private network namespace hides from everyone else.
    for socket in berth_supervisor::activated()? {
        socket.set_nonblocking(false)?;
        thread::spawn(move || admit(&socket, listen));
    }
    berth_worker::lend(listen, device, threads)?;
    Ok(())
}

fn admit(socket: &UnixListener, engine: SocketAddr) {
    for client in socket.incoming() {
        let relaying = client.and_then(|client| {
            thread::Builder::new().spawn(move || {
                if let Err(error) = relay(&client, engine) {
                    tracing::warn!("a borrower's connection broke: {error}");
                }
            })
        });
        if let Err(error) = relaying {
            tracing::warn!("cannot take a borrower's connection: {error}");
            thread::sleep(RETRY);
        }
    }
}

fn relay(mut client: &UnixStream, engine: SocketAddr) -> io::Result<()> {
    // The first client comes before the engine listens. If it never does, this process ends.
    let server = loop {
        match TcpStream::connect(engine) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => thread::sleep(RETRY),
            connected => break connected?,
        }
    };
    // A command comes in several small writes, and each would wait for a delayed acknowledgement.
    server.set_nodelay(true)?;
    let mut server = &server;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || {
            // However the borrower left, the engine must become free for the next one.
            let _ = io::copy(&mut client, &mut server);
            let _ = server.shutdown(Shutdown::Both);
        })?;
        let copied = io::copy(&mut server, &mut client);
        let _ = client.shutdown(Shutdown::Both);
        copied.map(drop)
    })
}
