//! Finds devices. A new process does it each time, so a driver that has come or gone is seen.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use berth_ggml::{Device, Error};
use berth_plan::{DeviceAddress, DeviceKind, FoundDevice, join_devices};

/// The local GPUs, or else the one device that is lent at `remote`.
pub fn probe(remote: Option<&str>) -> berth_ggml::Result<Vec<FoundDevice>> {
    let Some(endpoint) = remote else {
        return Ok(local());
    };
    // The engine would abort, and not say why.
    let reached = match endpoint.starts_with('/') {
        true => UnixStream::connect(endpoint).map(drop),
        false => TcpStream::connect(endpoint).map(drop),
    };
    reached.map_err(|error| {
        Error(format!(
            "cannot reach rpc://{endpoint}: {error}. Start `berthd lend`, or the tunnel to it"
        ))
    })?;
    let address = DeviceAddress::Remote(endpoint.to_owned());
    let found = describe(Device::remote(endpoint)?, address, DeviceKind::Remote);
    Ok(vec![FoundDevice {
        description: endpoint.into(),
        ..found
    }])
}

fn local() -> Vec<FoundDevice> {
    // Other back ends may work where CUDA does not. A policy that names a card by its UUID then
    // waits for it.
    let cuda = berth_pin::cuda_devices().unwrap_or_else(|error| {
        tracing::warn!("the NVIDIA driver did not start: {error}");
        Vec::new()
    });
    let gpus = Device::local().into_iter().filter_map(|device| {
        let (name, pci) = (device.name(), device.pci_address());
        // Partitions of one card share its PCI address, so the index counts too.
        let facts = cuda.iter().find(|card| match device.cuda_ordinal() {
            Some(ordinal) => ordinal == card.ordinal,
            None => pci.as_ref() == Some(&card.pci),
        });
        let kind = match device.kind() {
            berth_ggml::DeviceKind::Cpu | berth_ggml::DeviceKind::Other => return None,
            berth_ggml::DeviceKind::Gpu if !facts.is_some_and(|card| card.integrated) => {
                DeviceKind::Discrete
            }
            _ => DeviceKind::Integrated,
        };
        Some(FoundDevice {
            uuid: facts.map(|card| card.uuid.clone()),
            ..describe(device, DeviceAddress::Local { name, pci }, kind)
        })
    });
    join_devices(gpus.collect())
}

fn describe(device: Device, address: DeviceAddress, kind: DeviceKind) -> FoundDevice {
    let (free, memory) = device.memory();
    FoundDevice {
        addresses: vec![address],
        description: device.description(),
        kind,
        uuid: None,
        memory,
        free,
    }
}
