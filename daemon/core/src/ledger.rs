//! The devices as last probed, and the memory that each worker has booked.

use std::collections::BTreeMap;

use berth_api::{DeviceStatus, HostStatus};
use berth_config::{Hardware, HostLimits, Setup};
use berth_plan::{
    DRIVER_RESERVE, Device, DeviceAddress, DeviceId, DeviceKind, FoundDevice, Host, Machine,
    Planned, Policy, device_budget,
};

use crate::{ProbeResult, WorkerId};

#[derive(Clone, Debug)]
pub struct Ledger {
    host: HostLimits,
    cards: Vec<Card>,
    /// How the last look for local devices went.
    local: Option<Result<(), String>>,
    /// Why a lent device is not among the cards, by its `host:port`.
    unreachable: BTreeMap<String, String>,
    bookings: BTreeMap<WorkerId, WorkerBooking>,
}

#[derive(Clone, Debug)]
struct Card {
    found: FoundDevice,
    /// In use but not booked: other programs' memory, and the driver's for each worker.
    taken: u64,
    /// The same, when the card last had no worker.
    taken_when_empty: u64,
    /// An earlier probe saw it, and the last did not.
    lost: bool,
}

#[derive(Clone, Debug)]
struct WorkerBooking {
    host: u64,
    /// By the card's stable id, in the order of the plan's devices.
    cards: Vec<(String, u64)>,
    filling: Filling,
}

/// Until a probe has seen all of a worker's memory in use, it cannot tell that from other programs'.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Filling {
    Loading,
    Ready,
    Probed,
}

impl Ledger {
    pub fn new(host: HostLimits) -> Self {
        Self {
            host,
            cards: Vec::new(),
            local: None,
            unreachable: BTreeMap::new(),
            bookings: BTreeMap::new(),
        }
    }

    pub fn mark_ready(&mut self, worker: WorkerId) {
        self.bookings
            .entry(worker)
            .and_modify(|booking| booking.filling = Filling::Ready);
    }

    pub fn probe_begins(&mut self, remote: Option<&str>) {
        for booking in self
            .bookings
            .values_mut()
            .filter(|it| remote.is_none() && it.filling == Filling::Ready)
        {
            booking.filling = Filling::Probed;
        }
    }

    pub fn record(&mut self, probe: ProbeResult) {
        match probe {
            ProbeResult::Local(outcome) => {
                self.cards
                    .iter_mut()
                    .filter(|card| !card.is_remote())
                    .for_each(|card| card.lost = true);
                self.local = Some(outcome.as_ref().map(drop).map_err(String::clone));
                outcome
                    .into_iter()
                    .flatten()
                    .for_each(|found| self.update(found));
            }
            ProbeResult::Remote(endpoint, outcome) => {
                let address = DeviceAddress::Remote(endpoint.clone());
                self.cards.retain(|card| *card.found.address() != address);
                self.unreachable.remove(&endpoint);
                match outcome {
                    Ok(found) => self.update(found),
                    Err(cause) => drop(self.unreachable.insert(endpoint, cause)),
                }
            }
        }
    }

    /// How many of a device's workers the last probe may not have seen whole.
    fn filling(&self, device: &FoundDevice, gone: &[WorkerId]) -> u64 {
        let filling = self
            .staying(gone)
            .filter(|it| it.filling != Filling::Probed && it.on(device).is_some());
        filling.count() as u64
    }

    fn update(&mut self, mut found: FoundDevice) {
        // A card with no room for the probe's own context gives no size.
        let known = self.cards.iter().find(|it| it.found.id() == found.id());
        if let Some(known) = known.filter(|_| found.memory == 0) {
            found.memory = known.found.memory;
        }
        let (workers, booked) = self.booked_on(&found, &[]);
        let is_filling = self.filling(&found, &[]) > 0;
        let taken = found.memory.saturating_sub(found.free + booked);
        let mut card = Card {
            found,
            taken,
            taken_when_empty: taken,
            lost: false,
        };
        match self
            .cards
            .iter_mut()
            .find(|known| known.found.id() == card.found.id())
        {
            Some(known) => {
                if workers > 0 {
                    card.taken_when_empty = known.taken_when_empty;
                }
                if is_filling {
                    card.taken = card.taken.max(known.taken);
                }
                *known = card;
            }
            None => self.cards.push(card),
        }
    }

    /// Takes the loss of a card as meant, so that the automatic policy goes on without it.
    pub fn forget_lost(&mut self) {
        self.cards.retain(|card| !card.lost);
    }

    pub fn book(&mut self, worker: WorkerId, planned: &Planned) {
        let id = |address| {
            let mut present = self.cards.iter().filter(|card| !card.lost);
            let card = present.find(|card| card.found.addresses.contains(address));
            card.expect("a plan uses only devices of the last probe")
                .found
                .id()
        };
        let cards = planned
            .placement
            .devices
            .iter()
            .map(|device| (id(&device.address), 0))
            .collect();
        self.bookings.insert(
            worker,
            WorkerBooking {
                host: 0,
                cards,
                filling: Filling::Loading,
            },
        );
        self.correct(worker, planned);
    }

    /// Replaces a booking's bytes with those of the same plan, as measured.
    pub fn correct(&mut self, worker: WorkerId, measured: &Planned) {
        let Some(booking) = self.bookings.get_mut(&worker) else {
            return;
        };
        booking.host = measured.booking().host;
        for ((_, bytes), place) in booking.cards.iter_mut().zip(&measured.plan.devices) {
            *bytes = place.total;
        }
    }

    pub fn release(&mut self, worker: WorkerId) {
        self.bookings.remove(&worker);
    }

    pub fn workers(&self) -> Vec<WorkerId> {
        self.bookings.keys().copied().collect()
    }

    /// Whether a worker, other than those `gone`, has this lent device. It takes no second client.
    pub fn is_held(&self, endpoint: &str, gone: &[WorkerId]) -> bool {
        let id = DeviceId::Remote(endpoint.to_owned()).to_string();
        self.staying(gone)
            .any(|booking| booking.cards.iter().any(|(card, _)| *card == id))
    }

    /// What a model may take once the workers in `gone` have ended.
    pub fn machine(&self, setup: &Setup, pin_cap: u64, gone: &[WorkerId]) -> Machine {
        let booked: u64 = self.staying(gone).map(|booking| booking.host).sum();
        let budget = self
            .host
            .budget(setup.hardware.host_budget)
            .saturating_sub(booked);
        let devices = self.cards.iter().filter(|card| !card.lost).map(|card| {
            let (workers, booked) = self.booked_on(&card.found, gone);
            let (name, address) = card.name(&setup.hardware, &setup.policy);
            let left = self
                .budget(card, &setup.hardware, gone)
                .saturating_sub(booked);
            Device {
                name,
                address,
                kind: card.found.kind,
                unified: card.is_unified(),
                dedicated: device_budget(card.found.dedicated, booked, None),
                memory: card.found.memory,
                budget: if card.is_remote() && workers > 0 {
                    0
                } else {
                    left
                },
            }
        });
        Machine {
            host: Host { budget, pin_cap },
            devices: devices.collect(),
        }
    }

    /// Why the local devices are not to be chosen from: a model would end up on the host, or on a
    /// slower card, only because a driver has failed.
    pub fn local_trouble(&self) -> Option<String> {
        let lost = self.cards.iter().find(|card| card.lost).map(|card| {
            format!(
                "{} ({}) has disappeared. To go on without it, run `ctl reload`",
                card.found.default_name(),
                card.found.description
            )
        });
        self.local.clone().and_then(Result::err).or(lost)
    }

    /// Why no device has this id.
    pub fn why_missing(&self, id: &DeviceId) -> String {
        let cause = match id {
            DeviceId::Remote(endpoint) => self.unreachable.get(endpoint).cloned(),
            _ => self.local.clone().map(|probed| {
                probed
                    .err()
                    .unwrap_or_else(|| format!("{id} was not found"))
            }),
        };
        cause.unwrap_or_else(|| "it has not been probed yet".into())
    }

    /// Whether the worker lies on a place that holds more than `hardware` allows.
    pub fn is_overbooked(&self, worker: WorkerId, hardware: &Hardware) -> bool {
        let Some(booking) = self.bookings.get(&worker) else {
            return false;
        };
        let host = self.host_status(hardware);
        let mut used = self
            .cards
            .iter()
            .filter(|card| booking.on(&card.found).is_some());
        host.booked > host.budget
            || used.any(|card| {
                card.configured_budget(hardware)
                    .is_some_and(|budget| self.booked_on(&card.found, &[]).1 > budget)
            })
    }

    pub fn host_status(&self, hardware: &Hardware) -> HostStatus {
        HostStatus {
            memory: self.host.usable(),
            budget: self.host.budget(hardware.host_budget),
            booked: self.bookings.values().map(|booking| booking.host).sum(),
        }
    }

    /// The devices that were found, then those that only the config knows.
    pub fn device_status(&self, hardware: &Hardware) -> Vec<DeviceStatus> {
        let is_named = |card: &Card| hardware.devices.values().any(|device| card.has(&device.id));
        let shown = self
            .cards
            .iter()
            .filter(|card| !card.is_remote() || is_named(card));
        let found = shown.map(|card| {
            let booked = self.booked_on(&card.found, &[]).1;
            DeviceStatus {
                name: card.name(hardware, &Policy::default()).0,
                id: card.found.id(),
                description: card.found.description.clone(),
                unified: card.is_unified(),
                memory: card.found.memory,
                // A running worker's share of the driver's memory has come out of the reserve.
                budget: self.budget(card, hardware, &self.workers()),
                booked,
                missing: card.lost.then(|| "it has disappeared".to_owned()),
            }
        });
        let absent = hardware
            .devices
            .iter()
            .filter(|(_, device)| !self.cards.iter().any(|card| card.has(&device.id)));
        let absent = absent.map(|(name, device)| DeviceStatus {
            name: name.clone(),
            id: device.id.to_string(),
            missing: Some(self.why_missing(&device.id)),
            ..DeviceStatus::default()
        });
        found.chain(absent).collect()
    }

    fn budget(&self, card: &Card, hardware: &Hardware, gone: &[WorkerId]) -> u64 {
        // A worker that ends gives back the driver's memory too. That is at most its reserve, and
        // at most what has been taken since the card was empty.
        let leaving = self.booked_on(&card.found, &[]).0 - self.booked_on(&card.found, gone).0;
        let given_back =
            (leaving * DRIVER_RESERVE).min(card.taken.saturating_sub(card.taken_when_empty));
        device_budget(
            card.found.memory,
            // One that is loading has yet to take the driver's.
            card.taken - given_back + self.filling(&card.found, gone) * DRIVER_RESERVE,
            card.configured_budget(hardware),
        )
    }

    /// How many workers lie on a device, and with how many bytes.
    fn booked_on(&self, device: &FoundDevice, gone: &[WorkerId]) -> (u64, u64) {
        let booked = self.staying(gone).filter_map(|booking| booking.on(device));
        booked.fold((0, 0), |(workers, sum), bytes| (workers + 1, sum + bytes))
    }

    fn staying(&self, gone: &[WorkerId]) -> impl Iterator<Item = &WorkerBooking> {
        self.bookings
            .iter()
            .filter(|(worker, _)| !gone.contains(worker))
            .map(|(_, booking)| booking)
    }
}

impl WorkerBooking {
    fn on(&self, device: &FoundDevice) -> Option<u64> {
        let id = device.id();
        self.cards
            .iter()
            .find(|(card, _)| *card == id)
            .map(|&(_, bytes)| bytes)
    }
}

impl Card {
    fn is_remote(&self) -> bool {
        self.found.kind == DeviceKind::Remote
    }

    fn is_unified(&self) -> bool {
        self.found.kind == DeviceKind::Integrated
    }

    fn has(&self, id: &DeviceId) -> bool {
        self.found.matching(id).is_some()
    }

    /// A card can have several ids, and so several names. The policy's own comes first.
    fn name(&self, hardware: &Hardware, policy: &Policy) -> (String, DeviceAddress) {
        let names = hardware.devices.iter();
        let names = names.filter_map(|(name, device)| {
            Some((name.clone(), self.found.matching(&device.id)?.clone()))
        });
        names
            .min_by_key(|(name, _)| !policy.named_devices().any(|named| named == name))
            .unwrap_or_else(|| (self.found.default_name(), self.found.address().clone()))
    }

    fn configured_budget(&self, hardware: &Hardware) -> Option<u64> {
        let names = hardware
            .devices
            .values()
            .filter(|device| self.has(&device.id));
        names
            .filter_map(|device| Some(device.budget?.of(self.found.memory)))
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_too_full_to_tell_its_size_is_taken_for_full() {
        let mut ledger = Ledger::new(HostLimits::unrestricted(64 << 30));
        for bytes in [24 << 30, 0] {
            let name = "Vulkan0".into();
            ledger.record(ProbeResult::Local(Ok(vec![FoundDevice {
                addresses: vec![DeviceAddress::Local { name, pci: None }],
                description: String::new(),
                kind: DeviceKind::Discrete,
                uuid: None,
                memory: bytes,
                free: bytes,
                dedicated: 0,
            }])));
        }
        let card = &ledger.cards[0];
        assert_eq!((card.found.memory, card.taken), (24 << 30, 24 << 30));
    }
}
