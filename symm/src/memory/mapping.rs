//! A segment's memory on this host, and the atomics on its integers.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, AtomicI64, Ordering::SeqCst};

use rustix::mm::{self, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use crate::fork::PrivateFd;
use crate::{Error, Result, Runs};

/// An integer in each rank's part of a segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Word {
    /// Where it is, which must be a multiple of its size.
    pub offset_bytes: usize,
    /// Whether it has 64 bits, and not 32. Values wrap to fit.
    pub wide: bool,
}

/// A change to a word.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Update {
    /// Adds to it, wrapping around.
    Add(i64),
    /// Raises it to at least this.
    Max(i64),
    /// Replaces it.
    Swap(i64),
    /// Replaces it by the second value if it is the first.
    CompareSwap(i64, i64),
}

pub enum Atomic<'a> {
    Narrow(&'a AtomicI32),
    Wide(&'a AtomicI64),
}

/// A part for each rank. Those of ranks on other hosts have no memory, and are never touched.
pub struct Mapping {
    base: NonNull<u8>,
    /// The size of each part, and the distance between parts.
    len_bytes: usize,
    stride_bytes: usize,
    ranks: usize,
}

// SAFETY: the mapping belongs to no thread, and is handed out only as atomics or raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(
        file: &PrivateFd,
        ranks: usize,
        len_bytes: usize,
        stride_bytes: usize,
    ) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing of ours.
        let base = unsafe {
            mm::mmap(std::ptr::null_mut(), ranks * stride_bytes, access, MapFlags::SHARED, file, 0)
        }?;
        let base = NonNull::new(base.cast()).expect("mapped");
        Ok(Self { base, len_bytes, stride_bytes, ranks })
    }

    pub fn address(&self, rank: usize, offset_bytes: usize, len_bytes: usize) -> Result<*mut u8> {
        if rank >= self.ranks || offset_bytes.saturating_add(len_bytes) > self.len_bytes {
            return Err(Error::Local(format!(
                "{len_bytes} bytes at {offset_bytes} on rank {rank} are outside an allocation of \
                 {} bytes on {} ranks",
                self.len_bytes, self.ranks
            )));
        }
        Ok(self.base.as_ptr().wrapping_add(rank * self.stride_bytes + offset_bytes))
    }

    /// Copies `data` into `runs`, past their first `skip_bytes`.
    pub fn write(&self, rank: usize, runs: &Runs, skip_bytes: usize, data: &[u8]) -> Result<()> {
        let start = self.address(rank, runs.offset_bytes, runs.span_bytes())?;
        let end_bytes = skip_bytes.checked_add(data.len()).filter(|&end| end <= runs.len_bytes());
        let end_bytes =
            end_bytes.ok_or_else(|| Error::Local("a put is longer than its target".into()))?;
        runs.visit(skip_bytes..end_bytes, |offset_bytes, range| {
            let run = &data[range];
            // SAFETY: every run is within the span. Users' signals order it against other access.
            unsafe { start.add(offset_bytes).copy_from_nonoverlapping(run.as_ptr(), run.len()) };
        });
        Ok(())
    }

    /// The bytes of `runs`, packed.
    pub fn read(&self, rank: usize, runs: &Runs) -> Result<Vec<u8>> {
        let start = self.address(rank, runs.offset_bytes, runs.span_bytes())?;
        let mut data = vec![0; runs.len_bytes()];
        runs.visit(0..data.len(), |offset_bytes, range| {
            let run = &mut data[range];
            // SAFETY: as in `write`.
            unsafe { start.add(offset_bytes).copy_to_nonoverlapping(run.as_mut_ptr(), run.len()) };
        });
        Ok(data)
    }

    /// Returns what the word held.
    pub fn update(&self, rank: usize, word: Word, update: Update) -> Result<i64> {
        macro_rules! apply {
            ($atomic:expr) => {
                match update {
                    Update::Add(value) => $atomic.fetch_add(value as _, SeqCst),
                    Update::Max(value) => $atomic.fetch_max(value as _, SeqCst),
                    Update::Swap(value) => $atomic.swap(value as _, SeqCst),
                    Update::CompareSwap(old, new) => $atomic
                        .compare_exchange(old as _, new as _, SeqCst, SeqCst)
                        .unwrap_or_else(|seen| seen),
                }
            };
        }
        Ok(match self.atomic(rank, word)? {
            Atomic::Narrow(atomic) => apply!(atomic).into(),
            Atomic::Wide(atomic) => apply!(atomic),
        })
    }

    pub fn atomic(&self, rank: usize, Word { offset_bytes, wide }: Word) -> Result<Atomic<'_>> {
        let size_bytes = if wide { 8 } else { 4 };
        let address = self.address(rank, offset_bytes, size_bytes)?;
        if !offset_bytes.is_multiple_of(size_bytes) {
            return Err(Error::Local(format!("the word at {offset_bytes} is not aligned")));
        }
        // SAFETY: the word is aligned, and within a mapping that lives as long as `self`.
        Ok(unsafe {
            match wide {
                true => Atomic::Wide(AtomicI64::from_ptr(address.cast())),
                false => Atomic::Narrow(AtomicI32::from_ptr(address.cast())),
            }
        })
    }
}

impl Atomic<'_> {
    pub fn load(&self) -> i64 {
        match self {
            Self::Narrow(atomic) => atomic.load(SeqCst).into(),
            Self::Wide(atomic) => atomic.load(SeqCst),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and its addresses were only good while `self` lived.
        unsafe { super::heap::unmap(self.base, self.ranks * self.stride_bytes) };
    }
}
