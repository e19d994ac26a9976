//! The state of the one load that is under way, from finding room to a ready worker.

use std::time::Instant;

use berth_plan::{Margins, Planned};

use crate::WorkerId;

/// Workers of a lower rank are evicted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionRank {
    Leaving,
    /// The worker that the newcomer replaces.
    Predecessor,
    Idle,
    Busy,
}

pub struct Admission {
    pub model: String,
    pub worker: WorkerId,
    pub stage: AdmissionStage,
    pub margins: Margins,
}

pub enum AdmissionStage {
    Room(RoomSearch),
    /// Booked. A child makes a dry run on the real devices.
    DryRun(Box<Planned>),
    /// Booked. Other workers are giving up its share of the pin cap.
    Leasing(Box<Planned>),
    Loading,
}

#[derive(Default)]
pub struct RoomSearch {
    pub probe: ProbeState,
    /// When busy models stop getting new requests.
    pub drain_at: Option<Instant>,
    /// The other workers' ranks when it last looked for room, and whether `drain_at` had come.
    /// Planning takes time, so it is repeated only when this changes.
    pub last_inputs: Option<(Vec<(EvictionRank, WorkerId)>, bool)>,
    pub waits_for: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ProbeState {
    #[default]
    Stale,
    Probing,
    Fresh,
}

impl Admission {
    pub fn drain_at(&self) -> Option<Instant> {
        match &self.stage {
            AdmissionStage::Room(search) => search.drain_at,
            _ => None,
        }
    }

    pub fn waits_for(&self) -> Option<&str> {
        match &self.stage {
            AdmissionStage::Room(search) => search.waits_for.as_deref(),
            _ => None,
        }
    }

    pub fn is_leasing(&self, model: &str) -> bool {
        self.model == model && matches!(self.stage, AdmissionStage::Leasing(_))
    }

    /// Whether it needs the probe that is about to start.
    pub fn join_probe(&mut self) -> bool {
        self.freshen(ProbeState::Stale, ProbeState::Probing)
    }

    pub fn probe_ended(&mut self) {
        self.freshen(ProbeState::Probing, ProbeState::Fresh);
    }

    fn freshen(&mut self, from: ProbeState, to: ProbeState) -> bool {
        match &mut self.stage {
            AdmissionStage::Room(search) if search.probe == from => {
                search.probe = to;
                true
            }
            _ => false,
        }
    }

    /// Memory has been freed, and only a new probe can say how much.
    pub fn probe_again(&mut self) {
        if let AdmissionStage::Room(search) = &mut self.stage {
            search.probe = ProbeState::Stale;
            search.last_inputs = None;
        }
    }
}
