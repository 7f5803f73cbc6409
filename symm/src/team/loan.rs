//! Reads of a peer's private memory, which save the copy into the heap (rule 13).
//!
//! The kernel allows them only between processes that may trace each other, so a team tries one
//! between every pair of ranks on a host when it connects.

use std::io;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};

use super::call::ActiveCall;
use crate::{Error, Result};

/// Where a process keeps a known value, for its peers to try to read.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub pid: u32,
    address: usize,
    value: [u8; 8],
}

impl Probe {
    pub fn new(value: &[u8; 8]) -> Self {
        Self { pid: std::process::id(), address: value.as_ptr().expose_provenance(), value: *value }
    }

    pub fn is_readable(&self) -> bool {
        let mut seen = [0; 8];
        // SAFETY: `seen` is ours to write.
        unsafe { read(self.pid, self.address, &raw mut seen).is_ok() && seen == self.value }
    }
}

impl ActiveCall<'_> {
    /// Lets `rank` on this host read `bytes`, once it has our next signal. They must stay as they
    /// are until it has acknowledged them, or the call has failed.
    pub fn lend(&self, rank: usize, bytes: *const [u8]) {
        let [address, len_bytes] = &*self.team.fabric.inbox(self.team.rank(), rank).loan;
        address.store(bytes.expose_provenance() as u64, Ordering::Relaxed);
        len_bytes.store(bytes.len() as u64, Ordering::Relaxed);
    }

    /// Fills `data` from what `rank` has lent us, starting at `offset_bytes`.
    ///
    /// # Safety
    /// `data` must be ours to write, and a signal from `rank` must have announced the loan.
    pub unsafe fn read_loan(
        &self,
        rank: usize,
        offset_bytes: usize,
        data: *mut [u8],
    ) -> Result<()> {
        self.agree()?;
        let fabric = &self.team.fabric;
        let loan = &fabric.inbox(rank, self.team.rank()).loan;
        let [address, len_bytes] = [0, 1].map(|word| loan[word].load(Ordering::Relaxed) as usize);
        let Range { start, end } = offset_bytes..offset_bytes + data.len();
        assert!(end <= len_bytes, "rank {rank} has lent only {len_bytes} bytes");
        let pid = fabric.lenders.as_ref().expect("the team makes loans")[rank];
        // SAFETY: the caller vouches for `data`.
        let outcome = unsafe { read(pid, address + start, data) };
        // A lender that has given up may have reused the memory while we read it.
        fence(Ordering::SeqCst);
        self.check_abandoned()?;
        outcome.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => Error::Died { rank },
            _ => fabric.unreachable(rank).unwrap_or_else(|| {
                Error::Local(format!("cannot read the tensor of rank {rank}: {error}"))
            }),
        })
    }
}

/// # Safety
/// `data` must be ours to write.
unsafe fn read(pid: u32, address: usize, data: *mut [u8]) -> io::Result<()> {
    let mut done_bytes = 0;
    while done_bytes < data.len() {
        let rest = |start: *mut u8| libc::iovec {
            iov_base: start.wrapping_add(done_bytes).cast(),
            iov_len: data.len() - done_bytes,
        };
        let (own, remote) = (rest(data.cast()), rest(std::ptr::without_provenance_mut(address)));
        // SAFETY: the kernel writes only within `data`, and checks the remote range.
        match unsafe { libc::process_vm_readv(pid as _, &own, 1, &remote, 1, 0) } {
            ..=0 => return Err(io::Error::last_os_error()),
            read_bytes => done_bytes += read_bytes as usize,
        }
    }
    Ok(())
}
