//! What the system lets berth use of its memory, and so the budget and the pin cap in force.

use berth_api::size_text;

use crate::Amount;

/// The kernel cannot reclaim locked pages, and a host with too few others freezes.
const MOST_PINNED: Amount = Amount::Percent(80.0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostLimits {
    pub ram: u64,
    pub cgroup: Option<u64>,
    /// What each process may lock with mlock.
    pub memlock: Option<u64>,
    pub page: u64,
}

impl HostLimits {
    /// A host with this much RAM, and no limit of its own.
    pub const fn unrestricted(ram: u64) -> Self {
        Self {
            ram,
            cgroup: None,
            memlock: None,
            page: 4096,
        }
    }

    /// The host's budget in force.
    pub fn budget(&self, asked: Amount) -> u64 {
        asked.of(self.usable()).min(self.usable())
    }

    pub fn usable(&self) -> u64 {
        self.cgroup.map_or(self.ram, |limit| limit.min(self.ram))
    }

    /// The cap in force, in whole pages.
    pub fn pin_cap(&self, asked: Amount) -> u64 {
        let cap = asked.of(self.usable()).min(MOST_PINNED.of(self.usable()));
        cap - cap % self.page
    }

    /// Where the system allows less than `asked`: how much, and which setting to change.
    pub fn pin_notes(&self, asked: Amount) -> Vec<String> {
        let (cap, usable) = (self.pin_cap(asked), self.usable());
        let mut notes = Vec::new();
        if asked.of(usable) > MOST_PINNED.of(usable) {
            let (limit, way_out) = if usable < self.ram {
                ("the cgroup's limit", " Raise MemoryMax to pin more.")
            } else {
                ("RAM", "")
            };
            notes.push(format!(
                "pin_cap is {}, but berth pins at most {}, to leave a fifth of {limit} ({}) \
                 unlocked.{way_out}",
                size_text(asked.of(usable)),
                size_text(cap),
                size_text(usable),
            ));
        }
        if let Some(memlock) = self.memlock.filter(|&memlock| memlock < cap) {
            notes.push(format!(
                "The system lets each model lock only {} with mlock; memory registered with CUDA \
                 is exempt. Raise LimitMEMLOCK in the service, or `ulimit -l` in a shell.",
                size_text(memlock),
            ));
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const HOST: HostLimits = HostLimits::unrestricted(128 * GIB);

    #[test]
    fn a_cap_that_would_freeze_the_host_is_lowered() {
        let asked = Amount::Bytes(113 * GIB);
        assert_eq!(HOST.pin_cap(asked) / GIB, 102);
        assert!(HOST.pin_notes(asked)[0].contains("of RAM"));
        assert_eq!(HOST.pin_cap(Amount::Bytes(10_000)), 8192);
        assert_eq!(HOST.pin_notes(Amount::Percent(25.0)), [""; 0]);
    }

    #[test]
    fn notes_name_the_setting_that_allows_less() {
        let host = HostLimits {
            cgroup: Some(10 * GIB),
            memlock: Some(8 << 20),
            ..HOST
        };
        assert_eq!(host.pin_cap(Amount::Percent(50.0)), 5 * GIB);
        assert_eq!(host.pin_cap(Amount::Bytes(20 * GIB)), 8 * GIB);
        let notes = host.pin_notes(Amount::Bytes(20 * GIB));
        assert!(notes[0].contains("MemoryMax") && notes[0].contains(&size_text(8 * GIB)));
        assert!(notes[1].contains("LimitMEMLOCK") && notes[1].contains(&size_text(8 << 20)));
    }
}
