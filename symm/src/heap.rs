//! All ranks' heaps, side by side in one anonymous file that vanishes with its last user.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::control::Control;

/// Calls alternate between this many banks of the workspace (rule 6).
pub const BANKS: usize = 2;

/// The largest page size of the supported hosts.
const PAGE_BYTES: usize = 64 << 10;

const CONTROL_BYTES: usize = size_of::<Control>().next_multiple_of(PAGE_BYTES);

/// The bank that the call numbered `epoch` uses.
pub fn bank_of(epoch: u64) -> usize {
    (epoch % BANKS as u64) as usize
}

/// Where things are in the file (rule 1).
#[derive(Clone, Copy)]
pub struct Layout {
    pub ranks: usize,
    pub bank_bytes: usize,
    heap_bytes: usize,
    file_bytes: usize,
}

impl Layout {
    pub fn new(ranks: usize, workspace_bytes: usize) -> io::Result<Self> {
        let bank_bytes = workspace_bytes / BANKS / PAGE_BYTES * PAGE_BYTES;
        let heap_bytes = (BANKS * bank_bytes).saturating_add(CONTROL_BYTES);
        let file_bytes = heap_bytes.saturating_mul(ranks);
        // The kernel answers a request that it cannot meet by killing a process, so ask first.
        let available_bytes = available_memory_bytes().unwrap_or(isize::MAX as usize);
        if file_bytes > available_bytes {
            return Err(io::Error::other(format!(
                "{ranks} workspaces need {} MiB of memory, but only {} MiB is available",
                file_bytes >> 20,
                available_bytes >> 20
            )));
        }
        Ok(Self { ranks, bank_bytes, heap_bytes, file_bytes })
    }

    /// Makes the file, sealed so that nobody can shrink it under a mapping.
    pub fn create_file(&self) -> io::Result<OwnedFd> {
        let file = fs::memfd_create("shmem-ops", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, self.file_bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }
}

fn available_memory_bytes() -> Option<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

/// This process's mapping of every rank's heap.
pub struct Heaps {
    file: OwnedFd,
    base: NonNull<u8>,
    pub layout: Layout,
}

// SAFETY: the mapping belongs to no thread, and is handed out only as atomics or raw pointers.
unsafe impl Send for Heaps {}
// SAFETY: as above.
unsafe impl Sync for Heaps {}

impl Heaps {
    /// Maps the file, and takes possession of `rank`'s heap.
    pub fn open(file: OwnedFd, layout: Layout, rank: usize) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&file)?.st_size as u64 != layout.file_bytes as u64 {
            return Err(io::Error::other("the shared memory does not have the agreed size"));
        }
        // Running out of memory is an error here, but would be SIGBUS at first touch.
        let (start_bytes, len_bytes) = (rank * layout.heap_bytes, layout.heap_bytes);
        rustix::io::retry_on_intr(|| {
            fs::fallocate(&file, FallocateFlags::empty(), start_bytes as u64, len_bytes as u64)
        })?;

        let (len_bytes, access) = (layout.file_bytes, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing of ours.
        let base = unsafe {
            mm::mmap(std::ptr::null_mut(), len_bytes, access, MapFlags::SHARED, &file, 0)
        }?;
        let heaps = Self { file, base: NonNull::new(base.cast()).expect("mapped"), layout };
        // SAFETY: the range is our mapping, and a forked child is refused before it touches it.
        unsafe { mm::madvise(base, len_bytes, Advice::LinuxDontFork) }?;

        heaps.control(rank).inboxes.iter().for_each(|inbox| inbox.initialise());
        heaps.lock(libc::F_SETLK, rank)?;
        Ok(heaps)
    }

    pub fn control(&self, rank: usize) -> &Control {
        // SAFETY: each heap starts on a page with room for a `Control`, which is all atomics, so
        // any content is valid and any process may write it.
        unsafe { self.heap(rank).cast().as_ref() }
    }

    /// The start of the bank that `epoch` uses in `rank`'s heap.
    pub fn bank(&self, rank: usize, epoch: u64) -> NonNull<u8> {
        // SAFETY: the banks follow the control words within the heap (rule 1).
        unsafe { self.heap(rank).add(CONTROL_BYTES + bank_of(epoch) * self.layout.bank_bytes) }
    }

    /// Whether `rank`'s process exists. It holds a POSIX lock on byte `rank`, which the kernel
    /// drops when it dies and which its forked children do not inherit.
    pub fn is_alive(&self, rank: usize) -> bool {
        let holder = self.lock(libc::F_OFD_GETLK, rank);
        holder.map_or(true, |lock| i32::from(lock.l_type) != libc::F_UNLCK)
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
        match unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

impl Drop for Heaps {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and every reference into it borrowed `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.layout.file_bytes) };
    }
}
