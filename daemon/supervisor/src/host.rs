//! Reads the system's limits on memory and on locked memory.

use std::path::Path;
use std::{fs, io};

use berth_config::HostLimits;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{SysconfVar, sysconf};

/// Also raises the soft limit on locked memory to the hard one, for the workers to inherit.
pub fn read_limits() -> io::Result<HostLimits> {
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)?;
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(HostLimits {
        ram: sysinfo()?.ram_total(),
        cgroup: cgroup_limit(Path::new("/sys/fs/cgroup"), &membership),
        memlock: (hard != RLIM_INFINITY && !may_lock_any_amount()).then_some(hard),
        page: sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)? as u64,
    })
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
