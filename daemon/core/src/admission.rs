//! The state of a load that is under way, from finding room to a ready worker.

use std::time::Instant;

use berth_plan::{Margins, Planned};

use crate::WorkerId;
use crate::probes::Ticket;

/// Workers of a lower rank are evicted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionRank {
    Leaving,
    /// The worker that the newcomer replaces.
    Predecessor,
    Idle,
    Busy,
    /// It has its room and is not ready yet. It is waited for, and never evicted.
    Coming,
}

pub struct Admission {
    pub model: String,
    pub worker: WorkerId,
    pub stage: AdmissionStage,
    pub margins: Margins,
    pub waits_for: Option<String>,
}

pub enum AdmissionStage {
    Room(RoomSearch),
    /// Booked. A child makes a dry run on the real devices.
    DryRun(Box<Planned>),
    /// Booked. Other workers are giving up its share of the pin cap. From that time on, its minimum
    /// will do.
    Leasing(Box<Planned>, Instant),
    Loading,
}

#[derive(Default)]
pub struct RoomSearch {
    pub probe: Option<Ticket>,
    /// When busy models stop getting new requests.
    pub drain_at: Option<Instant>,
    /// Planning takes time, so it is repeated only when these change.
    pub last_inputs: Option<SearchInputs>,
    /// Those whose room it needs. `None` until it has looked.
    pub victims: Option<Vec<WorkerId>>,
}

#[derive(Clone, PartialEq)]
pub struct SearchInputs {
    pub others: Vec<(EvictionRank, WorkerId)>,
    /// The loads that came earlier and have no room yet, with their victims.
    pub ahead: Vec<(WorkerId, Vec<WorkerId>)>,
    /// `drain_at` has come.
    pub is_overdue: bool,
}

impl Admission {
    pub fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            AdmissionStage::Room(search) => search.drain_at,
            AdmissionStage::Leasing(_, until) => Some(*until),
            _ => None,
        }
    }

    pub fn search(&self) -> Option<&RoomSearch> {
        match &self.stage {
            AdmissionStage::Room(search) => Some(search),
            _ => None,
        }
    }

    pub fn is_leasing(&self, model: &str) -> bool {
        self.model == model && matches!(self.stage, AdmissionStage::Leasing(..))
    }

    pub fn probe_again(&mut self) {
        if let AdmissionStage::Room(search) = &mut self.stage {
            (search.probe, search.last_inputs, search.victims) = (None, None, None);
        }
    }
}
