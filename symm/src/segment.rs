//! Symmetric memory that users allocate: a part for each rank, in an anonymous file on each host.
//!
//! Its descriptor travels as the heap's does (rule 9). Each rank lets go when it likes, and the
//! memory goes with the last that can reach it.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Weak};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fabric::Fabric;
use crate::fork::PrivateFd;
use crate::handoff::Port;
use crate::heap::{self, PAGE_BYTES};
use crate::mapping::Mapping;
use crate::memory::{self, Pool};
use crate::network::{Errand, Key};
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
    /// To every rank's part, once a team on several hosts has shared them.
    pub(crate) keys: Vec<Arc<Key>>,
    /// The team's, which a segment does not keep alive.
    pub(crate) fabric: Weak<Fabric>,
    pub(crate) patience: Arc<WaitPolicy>,
}

impl Team {
    /// Allocates `len_bytes` of zeros on every rank, or fails on every rank. The fingerprint must
    /// settle the length.
    pub fn allocate(&mut self, fingerprint: &str, len_bytes: usize) -> Result<Segment> {
        let stride_bytes = len_bytes.max(1).div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES);
        let (pools, port) = (memory::pools(Path::new("/")), Port::bind());
        let card = port.as_ref().map(|port| (port.name.clone(), pools));
        let cards: Vec<(String, Vec<Pool>)> = self.share(fingerprint, card)?;
        let port = port.expect("every rank had a card");
        let (hosts, pools) = (self.hosts(), cards.iter().map(|card| &card.1[..]));
        memory::afford(pools, &hosts, stride_bytes, "symmetric tensors")
            .map_err(|(rank, reason)| Error::Refused { rank, reason })?;

        let dealer = hosts.first(self.rank());
        let deal = || {
            let file = heap::create_file(stride_bytes.saturating_mul(cards.len()))?;
            for rank in hosts.beside(dealer, cards.len()).skip(1) {
                port.send(&cards[rank].0, file.as_fd())?.ok_or(io::ErrorKind::WouldBlock)?;
            }
            io::Result::Ok(file)
        };
        let dealt = (self.rank() == dealer).then(deal).transpose();
        self.share(fingerprint, dealt.as_ref().map(drop))?;

        let receive = || port.receive(&cards[dealer].0)?.ok_or(io::ErrorKind::WouldBlock.into());
        let file = dealt.transpose().unwrap_or_else(receive);
        let made = file.and_then(|file| Segment::map(self, &file, len_bytes, stride_bytes));
        let id = self.epoch;
        let keys = self.share(fingerprint, made.as_ref().map(|made| made.1.clone()));
        // Only after an error that every rank has is it sure that none will use our key.
        if let (Some(beyond), Err(error)) = (&self.fabric.beyond, &keys)
            && error.is_recoverable()
        {
            beyond.network.release(id, !0);
        }
        let keys = keys?;
        let (mut segment, _) = made.expect("every rank's outcome was good");
        segment.keys = keys.into_iter().flatten().map(Arc::new).collect();
        Ok(segment)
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
    /// Also gives the key to this rank's part, if there are other hosts.
    fn map(
        team: &Team,
        file: &PrivateFd,
        len_bytes: usize,
        stride_bytes: usize,
    ) -> io::Result<(Self, Option<Key>)> {
        let (rank, id) = (team.rank(), team.epoch);
        heap::take_part(file, rank, team.size(), stride_bytes)?;
        let mapping = Arc::new(Mapping::new(file, team.size(), len_bytes, stride_bytes)?);
        let lent =
            team.fabric.beyond.as_ref().map(|way| way.network.lend(id, Arc::clone(&mapping)));
        let key = lent.transpose().map_err(io::Error::other)?;
        let (fabric, patience) = (Arc::downgrade(&team.fabric), Arc::clone(&team.patience));
        let (hosts, keys) = (team.hosts(), Vec::new());
        Ok((Self { mapping, id, rank, hosts, keys, fabric, patience }, key))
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
        let Some(network) = fabric.beyond.as_ref().map(|beyond| &beyond.network) else { return };
        network.release(self.id, 1 << self.rank);
        for rank in fabric.remote_peers() {
            network.ask(rank, Errand::Release { segment: self.id });
        }
    }
}
