//! The part of a call that differs from pair to pair, and so cannot be in its fingerprint.
//!
//! Ranks compare these counts in a call of their own, before anything moves. Every rank checks every
//! pair, so all reach one verdict, and none is left waiting for a peer that has backed out.

use std::hash::{Hash, Hasher};

use shmem_symm::{Error, Result};

/// A rank's account of what passes in one direction between it and a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PairCount {
    count: u64,
    checksum: u64,
}

impl PairCount {
    /// `count` things, about which both ends must have the same `details`.
    pub fn new(count: usize, details: impl Hash) -> Self {
        Self { count: count as u64, checksum: checksum(details) }
    }
}

/// A rank's accounts of what it sends to, and expects from, every rank.
#[derive(Clone, Debug)]
pub(crate) struct PairCounts {
    /// What is counted.
    pub unit: &'static str,
    /// The arguments that say what is sent, and those that say what is expected.
    pub arguments: [&'static str; 2],
    /// For each rank, what is sent and what is expected.
    pub by_peer: Vec<[PairCount; 2]>,
}

const PAIR_COUNT_BYTES: usize = 16;

impl PairCounts {
    /// Succeeds on all ranks if all pairs agree, or on none. `gather` joins every rank's bytes in
    /// rank order, and fails unless they are making the same call.
    pub fn validate(&self, gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
        let words = self.by_peer.as_flattened().iter().flat_map(|one| [one.count, one.checksum]);
        let mine: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        let (table, ranks) = (gather(&mine)?, self.by_peer.len());

        let entry = |rank: usize, peer: usize, direction: usize| {
            let bytes = &table[((rank * ranks + peer) * 2 + direction) * PAIR_COUNT_BYTES..];
            let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
            PairCount { count: word(0), checksum: word(1) }
        };
        let mut pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        pairs.try_for_each(|(from, to)| {
            self.compare(from, entry(from, to, 0), to, entry(to, from, 1))
        })
    }

    fn compare(&self, from: usize, sent: PairCount, to: usize, expected: PairCount) -> Result<()> {
        if sent == expected {
            return Ok(());
        }
        let Self { unit, arguments: [sending, expecting], .. } = self;
        let detail = if sent.count == expected.count { ", whose entries differ" } else { "" };
        Err(Error::Disagreement(format!(
            "rank {from} sends {} {unit} to rank {to} by its {sending}, \
             but rank {to} expects {} from it by its {expecting}{detail}",
            sent.count, expected.count
        )))
    }
}

/// A hash that does not depend on the compiler, which may differ between hosts.
pub(crate) fn checksum(value: impl Hash) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}
