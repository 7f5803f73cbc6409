//! How a rank reaches each peer: through shared memory on its own host, or through the transport.
//!
//! Every host maps a heap for every rank. That of a remote rank is a proxy, of which only the
//! inboxes are used: a writer changes its inbox there as for a local rank, and the transport
//! repeats the change in the real heap.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::memory::heap::Heaps;
use crate::protocol::control::{Inbox, Status};
use crate::protocol::signal::Change;
use crate::transport::{Action, Health, RemoteKey, Reply, Stream, Transfer, Transport};
use crate::{Error, Hosts};

pub struct Fabric {
    pub rank: usize,
    pub heaps: Arc<Heaps>,
    pub hosts: Hosts,
    pub remote: Option<RemoteTransport>,
}

/// The links to other hosts.
pub struct RemoteTransport {
    pub transport: Transport,
    /// The remote key of every rank's heap.
    pub keys: Vec<Arc<RemoteKey>>,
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
        self.remote.iter().flat_map(|_| self.peers()).filter(|&rank| self.route(rank).is_some())
    }

    /// The transport to `rank`, if it is on another host.
    pub fn route(&self, rank: usize) -> Option<&RemoteTransport> {
        self.remote.as_ref().filter(|_| !self.hosts.together(self.rank, rank))
    }

    pub fn inbox(&self, writer: usize, reader: usize) -> &Inbox {
        &self.heaps.control(reader).inboxes[writer]
    }

    /// Lets `rank` see a change to our inbox in its heap. A remote rank has once it replies.
    pub fn publish(&self, rank: usize, stream: Stream, change: Change<'_>) -> Option<Reply> {
        let (Some(remote), Change { text, flag }) = (self.route(rank), change) else {
            self.heaps.control(rank).doorbell.ring();
            return None;
        };
        if !text.is_empty() {
            let offset_bytes = text.as_ptr() as usize - self.heaps.heap(rank).as_ptr() as usize;
            let bytes = text.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes());
            remote.submit(rank, stream, offset_bytes, Action::Put(bytes.collect()));
        }
        let index = self.inbox(self.rank, rank).flags().position(|word| std::ptr::eq(word, flag));
        let index = index.expect("the flag is in that inbox");
        Some(remote.transport.signal(rank, stream, index, flag.load(Ordering::Relaxed)))
    }

    /// Changes this rank's status, for the local ranks and for each remote one.
    pub fn publish_status(
        &self,
        stream: Stream,
        change: impl Fn(&Status) -> Change<'_>,
    ) -> Vec<(usize, Reply)> {
        change(&self.heaps.control(self.rank).status);
        let tell = |rank| self.publish(rank, stream, change(&self.inbox(self.rank, rank).status));
        self.remote_peers().filter_map(|rank| Some((rank, tell(rank)?))).collect()
    }

    pub fn status(&self, rank: usize) -> &Status {
        match self.route(rank) {
            Some(_) => &self.inbox(rank, self.rank).status,
            None => &self.heaps.control(rank).status,
        }
    }

    /// Why `rank` is out of reach, if it is.
    pub fn unreachable(&self, rank: usize) -> Option<Error> {
        match self.route(rank).map(|remote| remote.transport.health(rank)) {
            None => (!self.heaps.is_alive(rank)).then_some(Error::Died { rank }),
            Some(Health::Lost(reason)) => Some(Error::Unreachable { rank, reason }),
            Some(_) => None,
        }
    }
}

impl RemoteTransport {
    /// Queues an action on `rank`'s heap.
    pub fn submit(&self, rank: usize, stream: Stream, offset_bytes: usize, action: Action) {
        self.transport.submit(Transfer::new(rank, stream, &self.keys[rank], offset_bytes, action));
    }
}
