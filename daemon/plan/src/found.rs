//! Devices as a probe finds them, and the ids by which a config names them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{DeviceAddress, DeviceKind};

/// A card that several back ends see is driven by the first of these that does.
const BACKENDS: [&str; 3] = ["cuda", "rocm", "vulkan"];

/// A config's `id`, in one spelling, so that equal ids compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceId {
    /// Such as `GPU-5f1c…`.
    Uuid(String),
    /// Such as `0000:01:00.0`.
    Pci(String),
    /// Such as `cuda:0`. It follows the order of discovery, so it is the least stable.
    Index { backend: String, index: u32 },
    /// The `host:port` of `rpc://host:port`, or the path of a Unix socket in `rpc:///path`.
    Remote(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "\"{0}\" is not a device id. Use a UUID (\"GPU-…\"), a PCI address (\"0000:01:00.0\"), \
     \"cuda:0\", \"rocm:0\", \"vulkan:0\", \"rpc://HOST:PORT\" or \"rpc:///SOCKET\"; `ctl devices` lists them"
)]
pub struct InvalidDeviceId(String);

impl FromStr for DeviceId {
    type Err = InvalidDeviceId;

    fn from_str(text: &str) -> Result<Self, InvalidDeviceId> {
        let id = text.trim().to_ascii_lowercase();
        socket(text.trim())
            .or_else(|| remote(&id))
            .or_else(|| uuid(&id))
            .or_else(|| pci(&id))
            .or_else(|| index(&id).filter(is_known_backend))
            .ok_or_else(|| InvalidDeviceId(text.to_owned()))
    }
}

fn socket(id: &str) -> Option<DeviceId> {
    let path = id
        .strip_prefix("rpc://")
        .filter(|path| path.starts_with('/') && !path.ends_with('/'))?;
    Some(DeviceId::Remote(path.into()))
}

fn remote(id: &str) -> Option<DeviceId> {
    let endpoint = id.strip_prefix("rpc://")?.trim_end_matches('/');
    let (host, port) = endpoint.split_once(':')?;
    let port = port.parse::<u16>().ok().filter(|port| *port != 0)?;
    (!host.is_empty()).then(|| DeviceId::Remote(format!("{host}:{port}")))
}

fn uuid(id: &str) -> Option<DeviceId> {
    let digits = id.strip_prefix("gpu-").or(id.strip_prefix("mig-"));
    let digits = digits.unwrap_or(id);
    let valid = digits.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && digits.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    valid.then(|| DeviceId::Uuid(format!("GPU-{digits}")))
}

/// lspci leaves the domain out, and nvidia-smi gives it eight digits.
fn pci(id: &str) -> Option<DeviceId> {
    let (slot, function) = id.split_once('.')?;
    let hex = |part| u32::from_str_radix(part, 16).ok();
    let parts: Vec<u32> = slot.split(':').map(hex).collect::<Option<_>>()?;
    let (domain, bus, device) = match parts[..] {
        [bus, device] => (0, bus, device),
        [domain, bus, device] => (domain, bus, device),
        _ => return None,
    };
    let function = hex(function)?;
    Some(DeviceId::Pci(format!(
        "{domain:04x}:{bus:02x}:{device:02x}.{function:x}"
    )))
}

/// Takes both `cuda:0` and the engine's `cuda0`.
fn index(id: &str) -> Option<DeviceId> {
    let backend = id.trim_end_matches(|c: char| c.is_ascii_digit());
    Some(DeviceId::Index {
        index: id[backend.len()..].parse().ok()?,
        backend: backend.strip_suffix(':').unwrap_or(backend).to_owned(),
    })
}

fn is_known_backend(id: &DeviceId) -> bool {
    matches!(id, DeviceId::Index { backend, .. } if BACKENDS.contains(&backend.as_str()))
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(text) | Self::Pci(text) => f.write_str(text),
            Self::Index { backend, index } => write!(f, "{backend}:{index}"),
            Self::Remote(endpoint) => write!(f, "rpc://{endpoint}"),
        }
    }
}

impl TryFrom<String> for DeviceId {
    type Error = InvalidDeviceId;

    fn try_from(text: String) -> Result<Self, InvalidDeviceId> {
        text.parse()
    }
}

impl From<DeviceId> for String {
    fn from(id: DeviceId) -> String {
        id.to_string()
    }
}

/// One physical device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FoundDevice {
    /// How each back end that sees it finds it, the preferred one first. Never empty.
    pub addresses: Vec<DeviceAddress>,
    /// Such as `NVIDIA GeForce RTX 3090`.
    pub description: String,
    /// An integrated device's memory is unified with the host's.
    pub kind: DeviceKind,
    pub uuid: Option<String>,
    pub memory: u64,
    /// At the time of the probe, so less what berth's workers and other programs held then.
    pub free: u64,
    /// Of an integrated device's memory, what the firmware has set aside for it.
    pub dedicated: u64,
}

impl FoundDevice {
    /// Every id that names it, the most stable first.
    pub fn ids(&self) -> Vec<DeviceId> {
        let by_backend = self.addresses.iter().filter_map(backend_id);
        let stable = [self.uuid_id(), self.pci_id()].into_iter().flatten();
        stable.chain(by_backend).collect()
    }

    /// The most stable id: the one to paste into a config, and to key bookings by.
    pub fn id(&self) -> String {
        let first = self.ids().into_iter().next();
        first.map_or_else(|| self.default_name(), String::from)
    }

    /// What to call it when the config does not, such as `cuda:0`.
    pub fn default_name(&self) -> String {
        match self.address() {
            DeviceAddress::Local { name, .. } => {
                let name = name.to_ascii_lowercase();
                index(&name).map_or(name, String::from)
            }
            other => backend_id(other).map(String::from).unwrap_or_default(),
        }
    }

    /// Through the preferred back end.
    pub fn address(&self) -> &DeviceAddress {
        &self.addresses[0]
    }

    /// Its address, if `id` names it. An id such as `vulkan:1` also chooses the back end.
    pub fn matching(&self, id: &DeviceId) -> Option<&DeviceAddress> {
        let mut addresses = self.addresses.iter();
        addresses
            .find(|address| backend_id(address).as_ref() == Some(id))
            .or_else(|| self.ids().contains(id).then(|| self.address()))
    }

    fn uuid_id(&self) -> Option<DeviceId> {
        uuid(&self.uuid.as_ref()?.to_ascii_lowercase())
    }

    fn pci_id(&self) -> Option<DeviceId> {
        self.addresses.iter().find_map(|address| match address {
            DeviceAddress::Local { pci: Some(at), .. } => pci(at),
            _ => None,
        })
    }

    /// Partitions of one card share its PCI address, but one back end lists them all.
    fn is_same_card(&self, other: &Self) -> bool {
        let mut backends = self.addresses.iter().map(backend_rank);
        if backends.any(|backend| backend == backend_rank(other.address())) {
            return false;
        }
        match (self.uuid_id(), other.uuid_id()) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.pci_id().is_some() && self.pci_id() == other.pci_id(),
        }
    }
}

fn backend_id(address: &DeviceAddress) -> Option<DeviceId> {
    match address {
        DeviceAddress::Local { name, .. } => index(&name.to_ascii_lowercase()),
        DeviceAddress::Remote(endpoint) => Some(DeviceId::Remote(endpoint.clone())),
        DeviceAddress::Dummy => None,
    }
}

fn backend_rank(address: &DeviceAddress) -> usize {
    let known = match backend_id(address) {
        Some(DeviceId::Index { backend, .. }) => BACKENDS.iter().position(|b| *b == backend),
        _ => None,
    };
    known.unwrap_or(BACKENDS.len())
}

/// Makes one device of a card that several back ends list, by UUID or PCI address and never by
/// index. A probe's reply is already joined.
pub fn join_devices(mut listed: Vec<FoundDevice>) -> Vec<FoundDevice> {
    listed.sort_by_key(|device| backend_rank(device.address()));
    let mut joined: Vec<FoundDevice> = Vec::new();
    for device in listed {
        match joined.iter_mut().find(|card| card.is_same_card(&device)) {
            Some(card) => {
                card.addresses.extend(device.addresses);
                card.uuid = card.uuid.take().or(device.uuid);
                // Not every back end tells an integrated GPU from a card.
                card.kind = card.kind.max(device.kind);
                card.dedicated = card.dedicated.max(device.dedicated);
            }
            None => joined.push(device),
        }
    }
    joined
}
