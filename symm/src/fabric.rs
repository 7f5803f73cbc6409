//! How a rank reaches each peer: through shared memory on its own host, and the network beyond.
//!
//! Every host has a place for every rank's heap. In the place of a rank that is elsewhere, only the
//! inboxes are used: a writer changes its own as it would a neighbour's, and the network repeats
//! the change in the real one.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::control::{Inbox, Status};
use crate::heap::Heaps;
use crate::network::{Action, Health, Key, Network, Reply, Stream, Transfer};
use crate::signal::Change;
use crate::{Error, Hosts};

pub struct Fabric {
    pub rank: usize,
    pub heaps: Arc<Heaps>,
    pub hosts: Hosts,
    pub beyond: Option<Beyond>,
}

/// The way to other hosts.
pub struct Beyond {
    pub network: Network,
    /// To every rank's heap.
    pub keys: Vec<Arc<Key>>,
    /// The rate of the team's slowest link.
    pub bytes_per_s: f64,
}

impl Fabric {
    /// The other ranks, starting with the next.
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.heaps.layout.ranks).chain(0..self.rank)
    }

    /// Those on other hosts.
    pub fn remote_peers(&self) -> impl Iterator<Item = usize> {
        self.beyond.iter().flat_map(|_| self.peers()).filter(|&rank| self.to(rank).is_some())
    }

    /// The way to `rank`, if it is on another host.
    pub fn to(&self, rank: usize) -> Option<&Beyond> {
        self.beyond.as_ref().filter(|_| !self.hosts.together(self.rank, rank))
    }

    pub fn inbox(&self, writer: usize, reader: usize) -> &Inbox {
        &self.heaps.control(reader).inboxes[writer]
    }

    /// Lets `rank` see a change to our inbox in its heap. On another host that takes until the reply.
    pub fn publish(&self, rank: usize, stream: Stream, change: Change<'_>) -> Option<Reply> {
        let (Some(beyond), Change { text, flag }) = (self.to(rank), change) else {
            self.heaps.control(rank).doorbell.ring();
            return None;
        };
        if !text.is_empty() {
            let offset_bytes = text.as_ptr() as usize - self.heaps.heap(rank).as_ptr() as usize;
            let bytes = text.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes());
            beyond.submit(rank, stream, offset_bytes, Action::Put(bytes.collect()));
        }
        let index = self.inbox(self.rank, rank).flags().position(|word| std::ptr::eq(word, flag));
        let index = index.expect("the flag is in that inbox");
        Some(beyond.network.signal(rank, stream, index, flag.load(Ordering::Relaxed)))
    }

    /// Changes this rank's status, for its neighbours and for each rank elsewhere.
    pub fn declare(
        &self,
        stream: Stream,
        change: impl Fn(&Status) -> Change<'_>,
    ) -> Vec<(usize, Reply)> {
        change(&self.heaps.control(self.rank).status);
        let tell = |rank| self.publish(rank, stream, change(&self.inbox(self.rank, rank).status));
        self.remote_peers().filter_map(|rank| Some((rank, tell(rank)?))).collect()
    }

    pub fn status(&self, rank: usize) -> &Status {
        match self.to(rank) {
            Some(_) => &self.inbox(rank, self.rank).status,
            None => &self.heaps.control(rank).status,
        }
    }

    /// Why `rank` is out of reach, if it is.
    pub fn absence(&self, rank: usize) -> Option<Error> {
        match self.to(rank).map(|beyond| beyond.network.health(rank)) {
            None => (!self.heaps.is_alive(rank)).then_some(Error::Died { rank }),
            Some(Health::Lost(reason)) => Some(Error::Unreachable { rank, reason }),
            Some(_) => None,
        }
    }
}

impl Beyond {
    /// Queues an action on `rank`'s heap.
    pub fn submit(&self, rank: usize, stream: Stream, offset_bytes: usize, action: Action) {
        self.network.submit(Transfer::new(rank, stream, &self.keys[rank], offset_bytes, action));
    }
}
