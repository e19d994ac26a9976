//! How far the one model that is being given room and loaded has come.

use std::time::Instant;

use berth_plan::{Margins, Planned};

use crate::WorkerId;

/// In the order in which workers are given up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Leaving,
    /// The worker that the newcomer replaces.
    Predecessor,
    Idle,
    Busy,
}

pub struct Admission {
    pub model: String,
    pub worker: WorkerId,
    pub stage: Stage,
    pub margins: Margins,
}

pub enum Stage {
    Room(Search),
    /// Booked. A child makes a dry run on the real devices.
    Checking(Box<Planned>),
    /// Booked. Other workers are giving up its part of the pin cap.
    Leasing(Box<Planned>),
    Loading,
}

#[derive(Default)]
pub struct Search {
    pub probe: Freshness,
    /// When busy models stop getting new requests.
    pub drain_at: Option<Instant>,
    /// The others as they stood when it last looked for room, and whether `drain_at` had come.
    /// Planning takes time, so it is repeated only when this changes.
    pub judged: Option<(Vec<(Standing, WorkerId)>, bool)>,
    pub waits_for: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Freshness {
    #[default]
    Stale,
    Probing,
    Fresh,
}

impl Admission {
    pub fn drain_at(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Room(search) => search.drain_at,
            _ => None,
        }
    }

    pub fn waits_for(&self) -> Option<&str> {
        match &self.stage {
            Stage::Room(search) => search.waits_for.as_deref(),
            _ => None,
        }
    }

    pub fn is_leasing(&self, model: &str) -> bool {
        self.model == model && matches!(self.stage, Stage::Leasing(_))
    }

    /// Whether it needs the probe that is about to start.
    pub fn join_probe(&mut self) -> bool {
        self.freshen(Freshness::Stale, Freshness::Probing)
    }

    pub fn probe_ended(&mut self) {
        self.freshen(Freshness::Probing, Freshness::Fresh);
    }

    fn freshen(&mut self, from: Freshness, to: Freshness) -> bool {
        match &mut self.stage {
            Stage::Room(search) if search.probe == from => {
                search.probe = to;
                true
            }
            _ => false,
        }
    }

    /// Memory has been freed, and only a new probe can say how much.
    pub fn probe_again(&mut self) {
        if let Stage::Room(search) = &mut self.stage {
            search.probe = Freshness::Stale;
            search.judged = None;
        }
    }
}
