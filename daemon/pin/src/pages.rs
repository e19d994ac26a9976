//! System calls on whole pages of this process's memory.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{self, MRemapFlags};
use nix::unistd::{SysconfVar, sysconf};

pub fn page_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        sysconf(SysconfVar::PAGE_SIZE)
            .ok()
            .flatten()
            .expect("Linux has a page size") as usize
    });
    *SIZE
}

fn pointer(address: usize) -> NonNull<c_void> {
    NonNull::new(address as *mut c_void).expect("nothing is mapped at address 0")
}

pub(crate) fn lock(pages: &Range<usize>) -> nix::Result<()> {
    // SAFETY: locking changes no byte, and fails on an address that is not mapped.
    unsafe { mman::mlock(pointer(pages.start), pages.len()) }.inspect_err(|_| {
        // A lock that fails while reading pages in stays in force.
        unlock(pages);
    })
}

pub(crate) fn unlock(pages: &Range<usize>) {
    // SAFETY: as for `lock`. It fails only where nothing is mapped, and so nothing locked.
    let _ = unsafe { mman::munlock(pointer(pages.start), pages.len()) };
}

/// Reads the pages under `bytes` in, and gives an error where touching them would raise SIGBUS.
pub(crate) fn read_in(bytes: &Range<usize>) -> nix::Result<()> {
    advise(bytes, libc::MADV_POPULATE_READ)
}

/// Reads a file's pages in, and separates them from their neighbours.
///
/// The kernel caches files in folios of up to 2 MiB. One that is partly locked either stays whole,
/// beyond the lease, or loses its lock when it is split. This advice splits it now.
pub(crate) fn split_folios(pages: &Range<usize>) -> nix::Result<()> {
    read_in(pages)?;
    advise(pages, libc::MADV_COLD)
}

/// Has the kernel hold this memory in huge pages as far as it can, which spares a decode step a
/// walk of the page tables for each 4 KiB of weights. A file's pages stay in the page cache.
pub(crate) fn collapse(pages: &Range<usize>) {
    // Linux's own number, which libc has only for glibc.
    const MADV_COLLAPSE: libc::c_int = 25;
    // Many kernels and file systems cannot, and memory may be too fragmented. That costs only speed.
    if let Err(error) = advise(pages, MADV_COLLAPSE) {
        tracing::trace!(
            "{} bytes of weights stay in small pages: {error}",
            pages.len()
        );
    }
}

fn advise(bytes: &Range<usize>, advice: libc::c_int) -> nix::Result<()> {
    let start = bytes.start / page_size() * page_size();
    // SAFETY: none of the advice above changes a byte.
    let status = unsafe { libc::madvise(start as *mut c_void, bytes.end - start, advice) };
    match Errno::result(status) {
        // Older kernels lack some of it. The pages are then read in when they are used.
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Anonymous memory that replaces part of a file's mapping, at the same address, until it
/// is dropped. CUDA can register such a copy on any card, and readers notice nothing.
#[derive(Debug)]
pub(crate) struct AnonymousCopy {
    pages: Range<usize>,
    /// A second mapping of the same part of the file, to put back.
    original: usize,
}

impl AnonymousCopy {
    /// # Safety
    /// `pages` lie in one shared, read-only file mapping that outlives the copy, and are not locked.
    pub(crate) unsafe fn over(pages: Range<usize>) -> nix::Result<Self> {
        let length = pages.len();
        read_in(&pages)?;
        // SAFETY: the caller's promise; nothing writes to a read-only mapping.
        let bytes = unsafe { std::slice::from_raw_parts(pages.start as *const u8, length) };
        let mut copy = memmap2::MmapMut::map_anon(length).map_err(|_| Errno::ENOMEM)?;
        copy.copy_from_slice(bytes);
        // SAFETY: an old size of 0 duplicates a shared mapping. The move replaces the pages at once
        // with equal ones, so other threads may go on reading.
        unsafe {
            let original = mman::mremap(
                pointer(pages.start),
                0,
                length,
                MRemapFlags::MREMAP_MAYMOVE,
                None,
            )?;
            if let Err(error) = move_over(copy.as_ptr() as usize, &pages) {
                let _ = mman::munmap(original, length);
                return Err(error);
            }
            // Its old address is free now, and may already be someone else's.
            std::mem::forget(copy);
            Ok(Self {
                pages,
                original: original.as_ptr() as usize,
            })
        }
    }
}

impl Drop for AnonymousCopy {
    fn drop(&mut self) {
        // SAFETY: `original` is ours and holds the same bytes as `pages`.
        if let Err(error) = unsafe { move_over(self.original, &self.pages) } {
            tracing::warn!(
                "a copy of {} bytes of experts stays in memory: {error}",
                self.pages.len()
            );
        }
    }
}

/// # Safety
/// `from` is a mapping of the caller's, of the same length and bytes as `pages`.
unsafe fn move_over(from: usize, pages: &Range<usize>) -> nix::Result<()> {
    let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
    // SAFETY: the caller's promise.
    unsafe {
        mman::mremap(
            pointer(from),
            pages.len(),
            pages.len(),
            flags,
            Some(pointer(pages.start)),
        )
    }
    .map(drop)
}
