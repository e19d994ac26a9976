//! Lent devices, over sockets that berth chooses.
//!
//! The engine's RPC knows only TCP, and lets in anyone who reaches its port. So this file defines
//! the C library's socket calls for the whole program, and the engine's are bound to these. Each
//! goes straight to the kernel, but for the engine's listener, which is never opened, and for one
//! reserved address, whose ports stand for Unix sockets.

use std::convert::Infallible;
use std::ffi::{CString, c_int, c_void};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, OnceLock};

use libc::{sockaddr, socklen_t, syscall};

use crate::runtime::failure;
use crate::{Device, Error, Result, init, sys};

/// No host has it.
const RESERVED: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
/// The path for each of its ports.
static PATHS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Where the engine believes that it listens, and the clients that it gets instead.
static LENDER: OnceLock<(SocketAddrV4, Mutex<Receiver<OwnedFd>>)> = OnceLock::new();
static ENGINE_LISTENER: OnceLock<c_int> = OnceLock::new();

impl Device {
    /// Connects to a lent device at `host:port`, or at the path of a Unix socket. Blocks while it
    /// serves another client.
    pub fn remote(endpoint: &str) -> Result<Self> {
        let mut address = endpoint.to_owned();
        if endpoint.starts_with('/') {
            let mut paths = PATHS.lock().expect("no thread panics with it");
            let port = paths
                .iter()
                .position(|path| path == endpoint)
                .unwrap_or_else(|| {
                    paths.push(endpoint.into());
                    paths.len() - 1
                });
            address = SocketAddrV4::new(RESERVED, port as u16).to_string();
        }
        let unreachable = || {
            failure(format_args!(
                "no device answers at {endpoint}; start `berthd lend` there"
            ))
        };
        let (plugin, address) = (plugin()?, CString::new(address).map_err(|_| unreachable())?);
        // SAFETY: the plug-in is live, and a server's devices are never freed.
        unsafe {
            let server = NonNull::new(sys::berth_rpc_connect(plugin, address.as_ptr()))
                .ok_or_else(unreachable)?;
            Self::from_raw(sys::ggml_backend_reg_dev_get(server.as_ptr(), 0))
                .ok_or_else(unreachable)
        }
    }

    /// Serves this device to each of the connected sockets in turn. Returns only if it cannot. The
    /// caller listens on the loopback `port`, so the engine could not if it tried.
    pub fn lend(self, port: u16, clients: Receiver<OwnedFd>, threads: u32) -> Result<Infallible> {
        let (address, _) =
            LENDER.get_or_init(|| (SocketAddrV4::new(Ipv4Addr::LOCALHOST, port), clients.into()));
        let address = CString::new(address.to_string()).expect("an address holds no NUL");
        // SAFETY: the plug-in and the device are live, and the address outlives the call.
        unsafe { sys::berth_rpc_serve(plugin()?, address.as_ptr(), threads as usize, self.raw()) };
        Err(failure("the engine cannot serve the device"))
    }
}

fn plugin() -> Result<sys::ggml_backend_reg_t> {
    init();
    // SAFETY: a read of the registry, with a C string.
    let plugin = unsafe { sys::ggml_backend_reg_by_name(c"RPC".as_ptr()) };
    (!plugin.is_null()).then_some(plugin).ok_or_else(|| {
        Error("this berthd was built without remote devices; build it with GGML_RPC=ON".into())
    })
}

/// # Safety
/// `address` is null or has `length` bytes.
unsafe fn ipv4(address: *const sockaddr, length: socklen_t) -> Option<SocketAddrV4> {
    let fits = !address.is_null() && length as usize >= size_of::<libc::sockaddr_in>();
    // SAFETY: the caller's promise, and any bytes are valid for this struct.
    let address = fits.then(|| unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() })?;
    let (host, port) = (
        u32::from_be(address.sin_addr.s_addr),
        u16::from_be(address.sin_port),
    );
    (c_int::from(address.sin_family) == libc::AF_INET).then(|| SocketAddrV4::new(host.into(), port))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bind(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the caller's arguments are valid for the system call.
    unsafe {
        match LENDER
            .get()
            .filter(|(lent, _)| ipv4(address, length) == Some(*lent))
        {
            Some(_) => ENGINE_LISTENER.set(socket).map_or(-1, |()| 0),
            None => syscall(libc::SYS_bind, socket, address, length) as c_int,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn listen(socket: c_int, backlog: c_int) -> c_int {
    match ENGINE_LISTENER.get() == Some(&socket) {
        true => 0,
        // SAFETY: it takes plain numbers.
        false => unsafe { syscall(libc::SYS_listen, socket, backlog) as c_int },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(
    socket: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    match LENDER
        .get()
        .filter(|_| ENGINE_LISTENER.get() == Some(&socket))
    {
        Some((_, clients)) => {
            let client = clients.lock().ok().and_then(|clients| clients.recv().ok());
            client.map_or(-1, OwnedFd::into_raw_fd)
        }
        // SAFETY: the caller's arguments are valid for the call.
        None => unsafe { libc::accept4(socket, address, length, 0) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the caller's arguments are valid for the system call, and its socket is its to replace.
    unsafe {
        let reserved = ipv4(address, length).filter(|address| *address.ip() == RESERVED);
        match reserved.and_then(|it| PATHS.lock().ok()?.get(usize::from(it.port())).cloned()) {
            Some(path) => UnixStream::connect(path)
                .map_or(-1, |unix| libc::dup2(unix.as_raw_fd(), socket).min(0)),
            None => syscall(libc::SYS_connect, socket, address, length) as c_int,
        }
    }
}

/// The engine gives up on a client whose socket has no `TCP_NODELAY`. A Unix socket never delays.
#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    socket: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    // SAFETY: the caller's arguments are valid for the system call.
    let result =
        unsafe { syscall(libc::SYS_setsockopt, socket, level, name, value, length) as c_int };
    let is_moot = (level, name) == (libc::IPPROTO_TCP, libc::TCP_NODELAY)
        && io::Error::last_os_error().raw_os_error() == Some(libc::EOPNOTSUPP);
    if is_moot { 0 } else { result }
}
