//! What a rank can ask of the network, and the order in which that happens (rule 10).

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::Hosts;

/// What it takes to reach some memory of a peer's.
#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteKey {
    pub address: u64,
    pub len_bytes: usize,
    pub packed: Vec<u8>,
}

impl RemoteKey {
    pub fn locate(&self, offset_bytes: usize, len_bytes: usize) -> u64 {
        let fits = offset_bytes.saturating_add(len_bytes) <= self.len_bytes;
        assert!(fits, "{len_bytes} bytes at {offset_bytes} are outside the peer's memory");
        self.address.wrapping_add(offset_bytes as u64)
    }
}

/// Is given a value once a transfer or a remote op is done: the bytes that it read, if any.
pub type Reply = Arc<OnceLock<Vec<u8>>>;

/// An operation on a peer's memory that does no harm if it happens twice.
pub struct Transfer {
    pub rank: usize,
    pub stream: Stream,
    pub key: Arc<RemoteKey>,
    /// Where each of the action's equal runs of bytes starts.
    pub offsets_bytes: Vec<usize>,
    pub action: Action,
    pub reply: Option<Reply>,
}

pub enum Action {
    /// A put from these bytes of this rank's heap.
    Send(Range<usize>),
    Put(Vec<u8>),
    Get(Vec<u8>),
    /// The put of a message, which follows its stream's earlier puts to the same host.
    Signal(Vec<u8>),
}

/// Streams do not wait for each other, so that an acknowledgement never queues behind data.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stream {
    Lane(usize),
    /// Users' own puts and gets.
    User,
    CallHeader,
    Urgent,
    /// The exception: it follows everything earlier for the same rank.
    Last,
}

impl Transfer {
    pub fn new(
        rank: usize,
        stream: Stream,
        key: &Arc<RemoteKey>,
        offset_bytes: usize,
        action: Action,
    ) -> Self {
        let (key, offsets_bytes) = (Arc::clone(key), vec![offset_bytes]);
        Self { rank, stream, key, offsets_bytes, action, reply: None }
    }

    pub fn is_bulk(&self) -> bool {
        matches!(self.stream, Stream::Lane(_) | Stream::User) && !self.is_signal()
    }

    fn is_signal(&self) -> bool {
        matches!(self.action, Action::Signal(_))
    }
}

/// The transfers that are not known to have arrived, as seen by one that came after them.
#[derive(Default)]
pub struct Earlier {
    ranks: u64,
    /// By host.
    puts: HashSet<(usize, Stream)>,
    /// By rank. A place's values must land in order, or a signal would go back.
    words: HashSet<(usize, u64)>,
}

impl Earlier {
    /// Adds the next transfer, and says whether it may start.
    pub fn admit(&mut self, transfer: &Transfer, hosts: &Hosts) -> bool {
        let Transfer { rank, stream, .. } = *transfer;
        let mut is_free = stream != Stream::Last || self.ranks >> rank & 1 == 0;
        self.ranks |= 1 << rank;
        if !transfer.is_bulk() {
            is_free &= self.words.insert((rank, transfer.key.locate(transfer.offsets_bytes[0], 0)));
        }
        match transfer.is_signal() {
            true => is_free &= !self.puts.contains(&(hosts.first(rank), stream)),
            false => _ = self.puts.insert((hosts.first(rank), stream)),
        }
        is_free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transfer_waits_for_what_it_announces_and_for_nothing_else() {
        let key = Arc::new(RemoteKey { address: 0, len_bytes: 64, packed: Vec::new() });
        let (hosts, mut earlier) = (Hosts::new([0, 1, 1, 2]), Earlier::default());
        let mut admit = |rank, stream, offset_bytes, action| {
            earlier.admit(&Transfer::new(rank, stream, &key, offset_bytes, action), &hosts)
        };
        assert!(admit(1, Stream::Lane(0), 0, Action::Send(0..8)));
        assert!(!admit(2, Stream::Lane(0), 8, Action::Signal(vec![1])), "the data is for its host");
        assert!(admit(3, Stream::Lane(0), 8, Action::Signal(vec![1])), "another host has none");
        assert!(!admit(3, Stream::Lane(0), 8, Action::Signal(vec![2])), "it must not overtake");
        assert!(admit(1, Stream::Lane(1), 16, Action::Signal(vec![1])), "another lane has none");
        assert!(admit(1, Stream::Lane(0), 32, Action::Send(8..16)));
        assert!(!admit(1, Stream::Last, 24, Action::Signal(vec![1])));
    }
}
