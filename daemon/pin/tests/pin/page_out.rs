//! Locked experts stay in memory when the kernel is told to drop the file. The rest of the file
//! is the control.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use berth_pin::{Backing, PinSetup, Pins, page_size};
use berth_test_models::Spec;
use berth_tests::{Daemon, MIB, wait_for};
use memmap2::Mmap;
use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;

use crate::child::alone;
use crate::experts::{Area, CHUNK, Experts, areas_of, lease};

fn areas_in_file(pid: u32, file: &File) -> Vec<Area> {
    let (mut areas, inode) = (areas_of(pid), file.metadata().unwrap().ino());
    areas.retain(|area| area.inode == inode);
    areas
}

fn page_out(pid: u32, addresses: &Range<usize>) -> nix::Result<()> {
    let (start, length) = (addresses.start as *mut _, addresses.len());
    // SAFETY: the advice changes no byte, and the descriptor is new.
    unsafe {
        if pid == std::process::id() {
            return Errno::result(libc::madvise(start, length, libc::MADV_PAGEOUT)).map(drop);
        }
        let process = Errno::result(libc::syscall(libc::SYS_pidfd_open, pid, 0))?;
        let process = OwnedFd::from_raw_fd(process as i32);
        let run = libc::iovec {
            iov_base: start,
            iov_len: length,
        };
        let (call, advice) = (libc::SYS_process_madvise, libc::MADV_PAGEOUT);
        Errno::result(libc::syscall(call, process.as_raw_fd(), &run, 1, advice, 0)).map(drop)
    }
}

/// The bytes of these areas' parts of the file that are in memory.
fn resident(file: &File, areas: &[Area]) -> u64 {
    // SAFETY: the mapping is never read.
    let map = unsafe { Mmap::map(file) }.unwrap();
    let mut pages = vec![0_u8; map.len().div_ceil(page_size())];
    // SAFETY: there is one byte for each page.
    let status = unsafe { libc::mincore(map.as_ptr() as *mut _, map.len(), pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    let of =
        |area: &Area| &pages[area.offset / page_size()..][..area.addresses.len() / page_size()];
    (areas
        .iter()
        .flat_map(of)
        .filter(|&page| page & 1 == 1)
        .count()
        * page_size()) as u64
}

fn assert_only_locked_pages_stay(pid: u32, file: &File, pinned: u64) {
    let (locked, rest): (Vec<_>, Vec<_>) = areas_in_file(pid, file)
        .into_iter()
        .partition(|area| area.locked);
    let size: u64 = rest.iter().map(|area| area.addresses.len() as u64).sum();
    assert!(pinned > MIB && size > 2 * pinned);
    wait_for("the kernel to drop what is not locked", || {
        for area in &locked {
            assert!(page_out(pid, &area.addresses).is_err());
        }
        let advised = rest
            .iter()
            .try_for_each(|area| page_out(pid, &area.addresses));
        posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        if advised == Err(Errno::EPERM) {
            eprintln!("no control: paging out another process needs CAP_SYS_NICE");
            return Some(());
        }
        advised.unwrap();
        (resident(file, &rest) < pinned / 4).then_some(())
    });
    assert_eq!(resident(file, &locked), pinned);
}

#[test]
fn locked_experts_survive_page_out_advice() {
    alone(|| {
        let experts = Experts::new(Backing::File);
        let mut pins = experts.pins(None, &[]);
        lease(&mut pins, 4 * MIB, true);
        experts.heat(&mut pins, 2);
        assert!(**experts.memory == *experts.truth);
        assert_only_locked_pages_stay(
            std::process::id(),
            &experts.file,
            pins.stats().pinned.weights,
        );
        assert!(**experts.memory == *experts.truth);
    });
}

#[test]
fn experts_stay_locked_when_they_become_huge_pages_and_the_lease_falls() {
    alone(|| {
        let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        (0..=255).for_each(|byte| file.write_all(&vec![byte; MIB as usize + 4096]).unwrap());
        file.sync_all().unwrap();
        // SAFETY: the file has no name, and is not written again.
        let map = unsafe { Mmap::map(&file) }.unwrap();
        let addresses = map.as_ptr() as usize..map.as_ptr() as usize + map.len();
        let setup = PinSetup {
            experts: vec![addresses],
            backing: Backing::File,
            engine: 0,
            uploads: None,
            cuda: None,
            most_experts: None,
        };
        // SAFETY: the mapping is read-only, and is dropped after the pins.
        let mut pins = unsafe { Pins::new(setup) };
        lease(&mut pins, 8 * MIB, false);
        assert!(std::iter::from_fn(|| pins.collapse_next().then_some(())).count() >= 3);
        lease(&mut pins, 5 * MIB, false);
        assert_only_locked_pages_stay(std::process::id(), &file, pins.stats().pinned.weights);
        let mut runs = map.chunks(MIB as usize + 4096).zip(0..=255);
        assert!(runs.all(|(run, byte)| run[0] == byte && run[run.len() - 1] == byte));
    });
}

#[test]
fn a_served_models_locked_experts_survive_page_out_advice() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = Spec {
        experts: 16,
        ..Spec::moe()
    }
    .write(folder.path().join("moe.gguf"));
    let file = File::open(&path).unwrap();
    file.sync_all().unwrap();
    let daemon = Daemon::start(&format!(
        "host.pin_cap = \"4MiB\"
         policies.p = {{ dense = [\"host\"], hot = [], heat = \"frozen\" }}
         models.moe = {{ path = {path:?}, policy = \"p\", threads = 1, context = 256 }}"
    ));
    daemon.load("moe");
    let model = wait_for("the experts to be pinned", || {
        Some(daemon.model("moe")).filter(|model| model.pinned > 4 * MIB - CHUNK)
    });
    assert_only_locked_pages_stay(model.pid.unwrap(), &file, model.pinned);
}
