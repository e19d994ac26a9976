//! Offers a local device to another berth.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::mpsc::Receiver;

use berth_ggml::Device;
use berth_plan::{DeviceId, HOST};

use crate::{Error, cores, load, probe};

/// Serves the device with this id, or else the CPU, to the clients that were let in at `port`.
pub fn lend(
    port: u16,
    clients: Receiver<OwnedFd>,
    device: Option<&str>,
    threads: Option<u32>,
) -> Result<Infallible, Error> {
    let device = match device {
        None | Some(HOST | "cpu") => Device::cpu()?,
        Some(text) => {
            let (id, found): (DeviceId, _) = (text.parse()?, probe::probe(None)?);
            let address = found.iter().find_map(|device| device.matching(&id));
            load::open_device(
                text,
                address.ok_or_else(|| Error::NoDevice(text.to_owned()))?,
            )?
        }
    };
    Ok(device.lend(port, clients, threads.unwrap_or_else(cores))?)
}
