//! What the system lets berth use: memory, locked memory and cores.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io, thread};

use berth_api::size_text;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{SysconfVar, sysconf};

use crate::config::Amount;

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
    /// Also raises the soft limit on locked memory to the hard one, for the workers to inherit.
    pub fn read() -> io::Result<Self> {
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)?;
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Ok(Self {
            ram: sysinfo()?.ram_total(),
            cgroup: cgroup_limit(Path::new("/sys/fs/cgroup"), &membership),
            memlock: (hard != RLIM_INFINITY && !may_lock_any_amount()).then_some(hard),
            page: sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)? as u64,
        })
    }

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

/// The cores that this process may use. A core's second thread only slows decoding down.
pub fn cores() -> u32 {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let siblings = |cpu: io::Result<fs::DirEntry>| {
        fs::read_to_string(cpu.ok()?.path().join("topology/thread_siblings_list")).ok()
    };
    let cpus = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten();
    match cpus.filter_map(siblings).collect::<BTreeSet<_>>().len() {
        0 => allowed as u32,
        physical => physical.min(allowed) as u32,
    }
}

/// Whether children have CAP_IPC_LOCK, which counts only in the first user namespace.
fn may_lock_any_amount() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    let maps_every_user = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities.is_some_and(|held| held & CAP_IPC_LOCK != 0)
        && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_every_user)
}

/// The tightest memory limit of a process's cgroup and of those above it, in either version.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| {
            fs::read_to_string(mount.join(group).join(file))
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        };
        Path::new(group).ancestors().filter_map(read).min()
    });
    limits.min()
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

    #[test]
    fn the_tightest_cgroup_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/memory.max", "1000\n"),
            ("a/b/memory.max", "max\n"),
            ("memory/c/memory.limit_in_bytes", "2000\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(cgroup_limit(mount.path(), "0::/a/b\n"), Some(1000));
        assert_eq!(
            cgroup_limit(mount.path(), "4:memory:/c\n1:cpu:/a\n0::/\n"),
            Some(2000)
        );
        assert_eq!(cgroup_limit(mount.path(), "0::/\n"), None);
    }
}
