//! A host's heaps, side by side in one anonymous file that vanishes with its last user.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Hosts;
use crate::fork::{self, PrivateFd};
use crate::protocol::control::{BANKS, Control, Inbox, bank_of};

/// The largest page size of the supported hosts.
pub const PAGE_BYTES: usize = 64 << 10;

const CONTROL_BYTES: usize = size_of::<Control>().next_multiple_of(PAGE_BYTES);

/// A POSIX signal undoes the allocation that it interrupts, so each must be short.
const ALLOCATION_BYTES: usize = 2 << 20;

/// Where things are in the file (rule 1).
#[derive(Clone, Copy)]
pub struct Layout {
    pub ranks: usize,
    pub bank_bytes: usize,
    pub heap_bytes: usize,
    pub file_bytes: usize,
}

impl Layout {
    /// Sizes saturate, and no host has that much to give.
    pub fn new(ranks: usize, workspace_bytes: usize) -> Self {
        let bank_bytes = workspace_bytes / BANKS / PAGE_BYTES * PAGE_BYTES;
        let heap_bytes = (BANKS * bank_bytes).saturating_add(CONTROL_BYTES);
        Self { ranks, bank_bytes, heap_bytes, file_bytes: heap_bytes.saturating_mul(ranks) }
    }

    /// Where a range of the bank that `epoch` uses lies in a heap.
    pub fn in_bank(&self, epoch: u64, offset_bytes: usize, len_bytes: usize) -> Range<usize> {
        let fits = offset_bytes.saturating_add(len_bytes) <= self.bank_bytes;
        assert!(fits, "{len_bytes} bytes at {offset_bytes} are outside the bank");
        let start_bytes = CONTROL_BYTES + bank_of(epoch) * self.bank_bytes + offset_bytes;
        start_bytes..start_bytes + len_bytes
    }

    /// That range of a heap, if it is within the banks.
    pub fn in_banks(&self, start_bytes: usize, len_bytes: usize) -> Option<Range<usize>> {
        let range = start_bytes..start_bytes.checked_add(len_bytes)?;
        (range.start >= CONTROL_BYTES && range.end <= self.heap_bytes).then_some(range)
    }
}

/// Makes a file, sealed so that nobody can shrink it under a mapping.
pub fn create_file(file_bytes: usize) -> io::Result<PrivateFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = PrivateFd::open(|| Ok(fs::memfd_create("shmem-ops", flags)?))?;
    // Ranks are given a descriptor, so nobody has a reason to open it through /proc.
    fs::fchmod(&file, Mode::empty())?;
    fs::ftruncate(&file, file_bytes as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Checks that the file has a part for each of `ranks`, and gives `rank`'s its memory.
///
/// Each rank does so for itself, before any peer touches the part, so it is on that rank's NUMA node.
pub fn allocate_part(
    file: &PrivateFd,
    rank: usize,
    ranks: usize,
    part_bytes: usize,
) -> io::Result<()> {
    let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    if !sealed || fs::fstat(file)?.st_size as u64 != (ranks * part_bytes) as u64 {
        return Err(io::Error::other("the shared memory does not have the agreed size"));
    }
    allocate(file, rank * part_bytes, part_bytes)
}

/// Running out of memory is an error here, but would be SIGBUS at first touch.
fn allocate(file: &PrivateFd, start_bytes: usize, len_bytes: usize) -> io::Result<()> {
    for done_bytes in (0..len_bytes).step_by(ALLOCATION_BYTES) {
        let start_bytes = (start_bytes + done_bytes) as u64;
        let len_bytes = ALLOCATION_BYTES.min(len_bytes - done_bytes) as u64;
        let allocate = || fs::fallocate(file, FallocateFlags::empty(), start_bytes, len_bytes);
        rustix::io::retry_on_intr(allocate)?;
    }
    Ok(())
}

/// Goes through libc, where UCX learns that what it may have registered is gone.
///
/// # Safety
/// The range must be a mapping that nothing uses any more.
pub unsafe fn unmap(base: NonNull<u8>, len_bytes: usize) {
    // SAFETY: the caller vouches for the range.
    unsafe { libc::munmap(base.as_ptr().cast(), len_bytes) };
}

/// This process's mapping of every rank's heap.
pub struct Heaps {
    file: PrivateFd,
    base: NonNull<u8>,
    pub layout: Layout,
    /// The ranks that are threads of this process. They all lose their locks when one leaves.
    pub in_process: Vec<usize>,
}

// SAFETY: the mapping belongs to no thread, and is handed out only as atomics or raw pointers.
unsafe impl Send for Heaps {}
// SAFETY: as above.
unsafe impl Sync for Heaps {}

impl Heaps {
    /// Maps the file, and takes possession of `rank`'s heap.
    pub fn open(file: PrivateFd, layout: Layout, rank: usize, hosts: &Hosts) -> io::Result<Self> {
        allocate_part(&file, rank, layout.ranks, layout.heap_bytes)?;
        for remote in (0..layout.ranks).filter(|&other| !hosts.together(rank, other)) {
            let inbox_bytes = offset_of!(Control, inboxes) + rank * size_of::<Inbox>();
            allocate(&file, remote * layout.heap_bytes + inbox_bytes, size_of::<Inbox>())?;
        }
        let (len_bytes, access) = (layout.file_bytes, ProtFlags::READ | ProtFlags::WRITE);
        let (base, hidden) = fork::without_forks(|| {
            // SAFETY: a new mapping at an address of the kernel's choice aliases nothing of ours.
            let base = unsafe {
                mm::mmap(std::ptr::null_mut(), len_bytes, access, MapFlags::SHARED, &file, 0)
            }?;
            // SAFETY: the range is our mapping, and a forked child never touches it (rule 9).
            io::Result::Ok((base, unsafe { mm::madvise(base, len_bytes, Advice::LinuxDontFork) }))
        })?;
        let base = NonNull::new(base.cast()).expect("mapped");
        let heaps = Self { file, base, layout, in_process: Vec::new() };
        hidden?;

        heaps.control(rank).inboxes.iter().for_each(|inbox| inbox.initialise());
        heaps.lock(libc::F_SETLK, rank)?;
        Ok(heaps)
    }

    /// Whether the caller is a fork of the process that has the mapping.
    pub fn is_forked(&self) -> bool {
        !self.file.owner.is_current()
    }

    pub fn control(&self, rank: usize) -> &Control {
        // SAFETY: each heap starts on a page with room for a `Control`, which is all atomics, so
        // any content is valid and any process may write it.
        unsafe { self.heap(rank).cast().as_ref() }
    }

    /// A range of `rank`'s heap.
    pub fn bytes(&self, rank: usize, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.layout.heap_bytes, "{range:?} is outside the heap");
        let start = self.heap(rank).as_ptr().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }

    /// Whether `rank`'s process exists. It holds a POSIX lock on byte `rank`, which the kernel
    /// drops when it dies and which its forked children do not inherit (rule 8).
    pub fn is_alive(&self, rank: usize) -> bool {
        let is_held = |lock: libc::flock| i32::from(lock.l_type) != libc::F_UNLCK;
        self.in_process.contains(&rank) || self.lock(libc::F_GETLK, rank).map_or(true, is_held)
    }

    fn heap(&self, rank: usize) -> NonNull<u8> {
        assert!(rank < self.layout.ranks, "rank {rank} is outside the team");
        // SAFETY: the mapping holds `ranks` heaps.
        unsafe { self.base.add(rank * self.layout.heap_bytes) }
    }

    fn lock(&self, command: libc::c_int, rank: usize) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: rank as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands that we use take a `flock`, and the descriptor is open.
        match unsafe { libc::fcntl(self.file.as_fd().as_raw_fd(), command, &mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

impl Drop for Heaps {
    fn drop(&mut self) {
        // A forked child has no mapping, so it must not unmap whatever now has that address.
        if !self.is_forked() {
            // SAFETY: this is our mapping, and every reference into it borrowed `self`.
            unsafe { unmap(self.base, self.layout.file_bytes) };
        }
    }
}
