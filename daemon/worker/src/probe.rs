//! Finds devices. A new process does it each time, so a driver that has come or gone is seen.

use std::cell::LazyCell;
use std::fs;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;

use berth_ggml::{Device, Error};
use berth_pin::CudaDevice;
use berth_plan::{DeviceAddress, DeviceKind, FoundDevice, join_devices};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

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
    let device = Device::remote(endpoint)?;
    Ok(vec![FoundDevice {
        description: endpoint.into(),
        ..describe(device, address, DeviceKind::Remote, device.memory())
    }])
}

fn local() -> Vec<FoundDevice> {
    // Other back ends may work where CUDA does not. A policy that names a card by its UUID then
    // waits for it.
    let cuda = berth_pin::cuda_devices().unwrap_or_else(|error| {
        tracing::warn!("the NVIDIA driver did not start: {error}");
        Vec::new()
    });
    let nvml = LazyCell::new(Nvml::init);
    let gpus = Device::local().into_iter().filter_map(|device| {
        // The engine would make a context to find either, and abort on a card with no room for one.
        let own = cuda
            .iter()
            .find(|card| Some(card.ordinal) == device.cuda_ordinal());
        let pci = own
            .map(|card| card.pci.clone())
            .or_else(|| device.pci_address());
        let memory = own.filter(|card| !card.integrated).and_then(|card| {
            let nvml = nvml.as_ref().map_err(ToString::to_string);
            let free =
                nvml.and_then(|nvml| free_memory(nvml, card).map_err(|error| error.to_string()));
            let free = free.inspect_err(|error| {
                tracing::debug!("a context of the probe's own will count as used memory: {error}")
            });
            Some((free.ok()?.min(card.memory), card.memory))
        });
        // Partitions of one card share its PCI address, so the index counts too.
        let facts = match device.cuda_ordinal() {
            Some(_) => own,
            None => cuda.iter().find(|card| pci.as_ref() == Some(&card.pci)),
        };
        let kind = match device.kind() {
            berth_ggml::DeviceKind::Cpu | berth_ggml::DeviceKind::Other => return None,
            berth_ggml::DeviceKind::Gpu if !facts.is_some_and(|card| card.integrated) => {
                DeviceKind::Discrete
            }
            _ => DeviceKind::Integrated,
        };
        let shared = pci.as_deref().filter(|_| kind == DeviceKind::Integrated);
        let dedicated = shared.and_then(|pci| carve_out(Path::new(PCI_DEVICES), pci));
        let address = DeviceAddress::Local {
            name: device.name(),
            pci,
        };
        Some(FoundDevice {
            uuid: facts.map(|card| card.uuid.clone()),
            dedicated: dedicated.unwrap_or(0),
            ..describe(
                device,
                address,
                kind,
                memory.unwrap_or_else(|| device.memory()),
            )
        })
    });
    join_devices(gpus.collect())
}

/// CUDA itself tells only a process with a context, which takes hundreds of MiB of what it measures.
fn free_memory(nvml: &Nvml, card: &CudaDevice) -> Result<u64, NvmlError> {
    Ok(nvml.device_by_uuid(card.uuid.as_str())?.memory_info()?.free)
}

/// What the firmware has set aside for an integrated GPU. Only AMD's driver has such a part.
fn carve_out(devices: &Path, pci: &str) -> Option<u64> {
    let text = fs::read_to_string(devices.join(pci).join("mem_info_vram_total"));
    text.ok()?.trim().parse().ok()
}

fn describe(
    device: Device,
    address: DeviceAddress,
    kind: DeviceKind,
    (free, memory): (u64, u64),
) -> FoundDevice {
    FoundDevice {
        addresses: vec![address],
        description: device.description(),
        kind,
        uuid: None,
        memory,
        free,
        dedicated: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_carve_out_is_read_from_the_driver_where_it_has_one() {
        let devices = tempfile::tempdir().unwrap();
        let card = devices.path().join("0000:c5:00.0");
        fs::create_dir(&card).unwrap();
        assert_eq!(carve_out(devices.path(), "0000:c5:00.0"), None);
        fs::write(card.join("mem_info_vram_total"), "103079215104\n").unwrap();
        assert_eq!(carve_out(devices.path(), "0000:c5:00.0"), Some(96 << 30));
    }
}
