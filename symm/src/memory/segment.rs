//! Symmetric memory that users allocate: a part for each rank, in an anonymous file on each host.
//!
//! Its descriptor travels as the heap's does (rule 9). Each rank frees it on its own, and the
//! memory is returned once no rank can reach it.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Weak};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::fd_socket::FdSocket;
use crate::fork::PrivateFd;
use crate::memory::budget::{self, MemoryPool};
use crate::memory::heap::{self, PAGE_BYTES};
use crate::memory::mapping::Mapping;
use crate::team::fabric::Fabric;
use crate::transport::Operation;
use crate::{Error, Hosts, Result, Team, WaitPolicy};

/// Room for what a rank tells the others. That of the largest team fits in the smallest bank.
const ENTRY_BYTES: usize = 4096;

/// One allocation, with the parts of this host's ranks mapped into this process.
pub struct Segment {
    pub(crate) mapping: Arc<Mapping>,
    /// The epoch in which it was made.
    pub(crate) id: u64,
    pub(crate) rank: usize,
    hosts: Hosts,
    /// The team's, which a segment does not keep alive.
    pub(crate) fabric: Weak<Fabric>,
    pub(crate) policy: Arc<WaitPolicy>,
}

impl Team {
    /// Allocates `len_bytes` of zeros on every rank, or fails on every rank. The fingerprint must
    /// settle the length.
    pub fn allocate(&mut self, fingerprint: &str, len_bytes: usize) -> Result<Segment> {
        let stride_bytes = len_bytes.max(1).div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES);
        let (pools, socket) = (budget::pools(Path::new("/")), FdSocket::bind());
        let info = socket.as_ref().map(|socket| (socket.name.clone(), pools));
        let peers: Vec<(String, Vec<MemoryPool>)> = self.share(fingerprint, info)?;
        let socket = socket.expect("every rank published its details");
        let (hosts, pools) = (self.hosts(), peers.iter().map(|info| &info.1[..]));
        budget::check(pools, &hosts, stride_bytes, "symmetric tensors")
            .map_err(|(rank, reason)| Error::Refused { rank, reason })?;

        let leader = hosts.first(self.rank());
        let create = || {
            let file = heap::create_file(stride_bytes.saturating_mul(peers.len()))?;
            for rank in hosts.beside(leader, peers.len()).skip(1) {
                socket.send(&peers[rank].0, file.as_fd())?.ok_or(io::ErrorKind::WouldBlock)?;
            }
            io::Result::Ok(file)
        };
        let created = (self.rank() == leader).then(create).transpose();
        self.share(fingerprint, created.as_ref().map(drop))?;

        let receive = || socket.receive(&peers[leader].0)?.ok_or(io::ErrorKind::WouldBlock.into());
        let file = created.transpose().unwrap_or_else(receive);
        let made = file.and_then(|file| Segment::map(self, &file, len_bytes, stride_bytes));
        let id = self.epoch;
        let outcome = self.share(fingerprint, made.as_ref().map(drop));
        // A peer may still use the segment, unless every rank got this error.
        if let (Some(transport), Err(error)) = (&self.fabric.transport, &outcome)
            && error.is_recoverable()
        {
            transport.release(id, !0);
        }
        outcome.map(|_| made.expect("every rank's outcome was good"))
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
        let (rank, id) = (team.rank(), team.epoch);
        heap::allocate_part(file, rank, team.size(), stride_bytes)?;
        let mapping = Arc::new(Mapping::new(file, team.size(), len_bytes, stride_bytes)?);
        if let Some(transport) = &team.fabric.transport {
            transport.export(id, Arc::clone(&mapping));
        }
        let (fabric, policy) = (Arc::downgrade(&team.fabric), Arc::clone(&team.policy));
        Ok(Self { mapping, id, rank, hosts: team.hosts(), fabric, policy })
    }

    /// Whether `rank` is on this host.
    pub fn is_local(&self, rank: usize) -> bool {
        self.mapping.address(rank, 0, 0).is_ok() && self.hosts.together(self.rank, rank)
    }

    /// The address of `len_bytes` at `offset_bytes` of the part of `rank` on this host, through
    /// which a store is a put and a load is a get.
    pub fn address(&self, rank: usize, offset_bytes: usize, len_bytes: usize) -> Result<*mut u8> {
        let address = self.mapping.address(rank, offset_bytes, len_bytes)?;
        let elsewhere = || Error::Local(format!("rank {rank} is on another host"));
        self.is_local(rank).then_some(address).ok_or_else(elsewhere)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let Some(fabric) = self.fabric.upgrade() else { return };
        let Some(transport) = &fabric.transport else {
            return;
        };
        transport.release(self.id, 1 << self.rank);
        for rank in fabric.remote_peers() {
            transport.submit(rank, Operation::Release { segment: self.id });
        }
    }
}
