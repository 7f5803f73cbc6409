//! Symmetric memory that users allocate: a part for each rank, in an anonymous file of its own.
//!
//! Its descriptor travels as the heap's does (rule 9). Each rank unmaps it when it likes, and the
//! memory goes with the last.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use rustix::mm::{self, MapFlags, ProtFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fork::PrivateFd;
use crate::handoff::Port;
use crate::heap::{self, Heaps, PAGE_BYTES};
use crate::memory::{self, Pool};
use crate::{Error, Patience, Result, Team};

/// Room for what a rank tells the others. That of the largest team fits in the smallest bank.
const ENTRY_BYTES: usize = 4096;

/// One allocation, with every rank's part mapped into this process.
pub struct Segment {
    base: NonNull<u8>,
    /// The size of each part, and the distance between parts.
    len_bytes: usize,
    stride_bytes: usize,
    pub(crate) rank: usize,
    ranks: usize,
    /// The team's, which a segment does not keep alive.
    pub(crate) heaps: Weak<Heaps>,
    pub(crate) patience: Arc<Patience>,
}

// SAFETY: the mapping belongs to no thread, and is handed out only as atomics or raw pointers.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Team {
    /// Allocates `len_bytes` of zeros on every rank, or fails on every rank. The fingerprint must
    /// settle the length.
    pub fn allocate(&mut self, fingerprint: &str, len_bytes: usize) -> Result<Segment> {
        let stride_bytes = len_bytes.max(1).div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES);
        let (pools, port) = (memory::pools(Path::new("/")), Port::bind());
        let card = port.as_ref().map(|port| (port.name.clone(), pools));
        let cards: Vec<(String, Vec<Pool>)> = self.share(fingerprint, card)?;
        let port = port.expect("every rank had a card");
        memory::afford(cards.iter().map(|card| &card.1[..]), stride_bytes, "symmetric tensors")
            .map_err(|(rank, reason)| Error::Refused { rank, reason })?;

        let deal = || {
            let file = heap::create_file(stride_bytes.saturating_mul(cards.len()))?;
            for (name, _) in &cards[1..] {
                port.send(name, file.as_fd())?.ok_or(io::ErrorKind::WouldBlock)?;
            }
            io::Result::Ok(file)
        };
        let dealt = (self.rank() == 0).then(deal).transpose();
        self.share(fingerprint, dealt.as_ref().map(drop))?;

        let receive = || port.receive(&cards[0].0)?.ok_or(io::ErrorKind::WouldBlock.into());
        let file = dealt.transpose().unwrap_or_else(receive);
        let segment = file.and_then(|file| Segment::map(self, &file, len_bytes, stride_bytes));
        self.share(fingerprint, segment.as_ref().map(drop))?;
        Ok(segment.expect("every rank's outcome was good"))
    }

    /// Every rank's value, or on all of them the lowest rank's failure.
    fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        fingerprint: &str,
        mine: std::result::Result<T, &io::Error>,
    ) -> Result<Vec<T>> {
        let mine = mine.map_err(|error| format!("it cannot set up shared memory: {error}"));
        let mut entry = serde_json::to_vec(&mine).expect("entries are plain data");
        entry.resize(ENTRY_BYTES, b' ');
        let read = |(rank, entry)| {
            let entry = serde_json::from_slice(entry).unwrap_or_else(|cut| Err(cut.to_string()));
            entry.map_err(|reason| Error::Refused { rank, reason })
        };
        self.gather(fingerprint, &entry)?.chunks(ENTRY_BYTES).enumerate().map(read).collect()
    }
}

impl Segment {
    fn map(
        team: &Team,
        file: &PrivateFd,
        len_bytes: usize,
        stride_bytes: usize,
    ) -> io::Result<Self> {
        let (rank, ranks) = (team.rank(), team.size());
        heap::take_part(file, rank, ranks, stride_bytes)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing of ours.
        let base = unsafe {
            mm::mmap(std::ptr::null_mut(), ranks * stride_bytes, access, MapFlags::SHARED, file, 0)
        }?;
        let (heaps, patience) = (Arc::downgrade(&team.heaps), Arc::clone(&team.patience));
        let base = NonNull::new(base.cast()).expect("mapped");
        Ok(Self { base, len_bytes, stride_bytes, rank, ranks, heaps, patience })
    }

    /// The address of `len_bytes` at `offset_bytes` of `rank`'s part, through which a store is a
    /// put and a load is a get.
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
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and its addresses were only good while `self` lived.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.ranks * self.stride_bytes) };
    }
}
