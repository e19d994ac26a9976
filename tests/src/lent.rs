//! Real second and third devices: this machine's CPU, lent over loopback.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use crate::process::Running;
use crate::{binary, wait_for};

pub struct Lent {
    process: Running,
    port: u16,
}

/// A loopback port on which nothing listens.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

impl Lent {
    pub fn start() -> Self {
        Self::start_on(free_port())
    }

    /// It computes on one thread, as several of them share the machine.
    pub fn start_on(port: u16) -> Self {
        let mut command = binary("berthd");
        command.args([
            "lend",
            "--threads",
            "1",
            "--listen",
            &format!("127.0.0.1:{port}"),
        ]);
        Self::start_with(command, port)
    }

    /// Starts any of ggml's RPC servers, which the command tells to listen on this loopback port.
    pub fn start_with(mut command: Command, port: u16) -> Self {
        let mut process = Running(command.stdout(Stdio::null()).spawn().unwrap());
        // The server takes one client at a time, so look for its port without connecting.
        let listening = format!("0100007F:{port:04X} 00000000:0000 0A");
        wait_for("the lent device to listen", || {
            assert_eq!(process.0.try_wait().unwrap(), None, "the lender ended");
            fs::read_to_string("/proc/net/tcp")
                .unwrap()
                .contains(&listening)
                .then_some(())
        });
        Self { process, port }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn id(&self) -> String {
        format!("rpc://{}", self.address())
    }

    /// The config's table for this device, with a budget such as `"64MiB"`.
    pub fn config(&self, name: &str, budget: &str) -> String {
        format!(
            "[devices.{name}]\nid = \"{}\"\nbudget = \"{budget}\"\n",
            self.id()
        )
    }
}
