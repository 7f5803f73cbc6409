//! How a rank reaches each peer: through shared memory on its own host, or through the transport.
//!
//! Every host maps a heap for every rank. That of a remote rank is a proxy, of which only the
//! inboxes are used: a writer changes its inbox there as for a local rank, and the transport
//! repeats the change in the real heap.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::memory::heap::Heaps;
use crate::protocol::control::{Inbox, State, Status};
use crate::protocol::signal::Change;
use crate::transport::{Health, InboxFlag, Operation, Order, Reply, Transport};
use crate::{Error, Hosts};

pub struct Fabric {
    pub rank: usize,
    pub heaps: Arc<Heaps>,
    pub hosts: Hosts,
    /// The links to other hosts, if there are any, and the rate of the team's slowest.
    pub transport: Option<Transport>,
    pub link_bytes_per_s: f64,
    /// Each rank's process id, if all that share a host can read each other's memory.
    pub lenders: Option<Vec<u32>>,
}

impl Fabric {
    /// The other ranks, starting with the next.
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.heaps.layout.ranks).chain(0..self.rank)
    }

    /// Those on other hosts.
    pub fn remote_peers(&self) -> impl Iterator<Item = usize> {
        self.transport.iter().flat_map(|_| self.peers()).filter(|&rank| self.route(rank).is_some())
    }

    /// The transport to `rank`, if it is on another host.
    pub fn route(&self, rank: usize) -> Option<&Transport> {
        self.transport.as_ref().filter(|_| !self.hosts.together(self.rank, rank))
    }

    pub fn inbox(&self, writer: usize, reader: usize) -> &Inbox {
        &self.heaps.control(reader).inboxes[writer]
    }

    /// Lets `rank` see a change to our inbox in its heap.
    pub fn publish(&self, rank: usize, order: Order, change: Change<'_>) {
        match self.route(rank) {
            Some(transport) => {
                transport.submit(rank, Operation::InboxFlag(order, self.flag(rank, change)))
            }
            None => self.heaps.control(rank).doorbell.ring(),
        }
    }

    /// Changes this rank's status. Each remote rank replies once it has the change.
    pub fn publish_status(
        &self,
        order: Order,
        change: impl Fn(&Status) -> Change<'_>,
    ) -> Vec<(usize, Reply)> {
        change(&self.heaps.control(self.rank).status);
        let Some(transport) = &self.transport else { return Vec::new() };
        let tell = |rank| {
            let flag = self.flag(rank, change(&self.inbox(self.rank, rank).status));
            let reply = Reply::default();
            transport.submit(
                rank,
                Operation::InboxFlag(order, InboxFlag { reply: Some(reply.clone()), ..flag }),
            );
            (rank, reply)
        };
        self.remote_peers().map(tell).collect()
    }

    /// Tells the peers that this rank makes no more calls, and why (rule 8).
    pub fn give_up(&self, error: &Error) {
        self.publish_status(Order::Urgent, |status| status.give_up(&error.to_string()));
        // The caller may now reuse what it has lent (rule 13).
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    fn flag(&self, rank: usize, Change { text, flag }: Change<'_>) -> InboxFlag {
        let index = self.inbox(self.rank, rank).flags().position(|word| std::ptr::eq(word, flag));
        let text = text.iter().flat_map(|word| word.load(Ordering::Relaxed).to_le_bytes());
        let (value, text) = (flag.load(Ordering::Relaxed), text.collect::<Vec<_>>().into());
        InboxFlag { index: index.expect("the flag is in that inbox"), value, text, reply: None }
    }

    pub fn status(&self, rank: usize) -> &Status {
        match self.route(rank) {
            Some(_) => &self.inbox(rank, self.rank).status,
            None => &self.heaps.control(rank).status,
        }
    }

    /// Why `rank` will do no more, if it will not (rule 8).
    pub fn peer_failure(&self, rank: usize) -> Option<Error> {
        // In this order, so that a rank which leaves and exits is not taken for dead.
        let unreachable = self.unreachable(rank);
        match self.status(rank).state() {
            State::Member => unreachable,
            State::Left => Some(Error::Left { rank }),
            State::GaveUp(reason) => Some(Error::GaveUp { rank, reason }),
        }
    }

    /// Why `rank` is out of reach, if it is.
    pub fn unreachable(&self, rank: usize) -> Option<Error> {
        match self.route(rank).map(|transport| transport.health(rank)) {
            None => (!self.heaps.is_alive(rank)).then_some(Error::Died { rank }),
            Some(Health::Lost(reason)) => Some(Error::Unreachable { rank, reason }),
            Some(_) => None,
        }
    }
}
