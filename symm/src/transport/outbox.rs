//! Turns a rank's operations into numbered messages, in the order that rule 10 asks for.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::message::{Message, Payload, Position, STREAMS, Stream};
use super::queue::Queue;
use crate::{Hosts, Runs};

/// Is given a value once an operation has been applied: the bytes that it read, if any.
pub type Reply = Arc<OnceLock<Vec<u8>>>;

/// What a rank can ask of a peer on another host.
pub enum Operation {
    /// A lane's write at an offset of the peer's heap.
    Write {
        lane: usize,
        offset_bytes: usize,
        data: Payload,
    },
    InboxFlag(Order, InboxFlag),
    Put {
        segment: u64,
        runs: Runs,
        data: Payload,
        reply: Reply,
    },
    /// A message that the peer answers with `len_bytes`.
    Ask {
        message: Message,
        len_bytes: usize,
        reply: Reply,
    },
    Release {
        segment: u64,
    },
}

/// A new value for one of the flags of this rank's inbox on the peer.
#[derive(Clone)]
pub struct InboxFlag {
    pub index: usize,
    pub value: u64,
    pub text: Payload,
    pub reply: Option<Reply>,
}

/// What a flag must not overtake.
#[derive(Clone, Copy)]
pub enum Order {
    /// Nothing.
    Urgent,
    /// That lane's writes to the peer's host.
    Lane(usize),
    /// Everything earlier for the peer.
    Last,
}

pub struct Outbox {
    hosts: Hosts,
    peers: Vec<Peer>,
    /// What waits for some messages to be acknowledged, oldest first.
    deferred: Vec<(Vec<Position>, Deferred)>,
}

#[derive(Default)]
struct Peer {
    queues: [Queue; 2],
    /// The number of each lane's latest write.
    last_writes: HashMap<usize, u64>,
    /// By the request's number: the answer so far, and its full length.
    answers: HashMap<u64, (Vec<u8>, usize, Reply)>,
}

enum Deferred {
    Reply(Reply),
    InboxFlag(usize, Order, InboxFlag),
}

impl Outbox {
    pub fn new(hosts: Hosts, ranks: usize) -> Self {
        Self { hosts, peers: (0..ranks).map(|_| Peer::default()).collect(), deferred: Vec::new() }
    }

    pub fn queue(&mut self, rank: usize, stream: Stream) -> &mut Queue {
        &mut self.peers[rank].queues[stream as usize]
    }

    pub fn submit(&mut self, rank: usize, operation: Operation) {
        let Peer { queues: [_, bulk], last_writes, answers } = &mut self.peers[rank];
        match operation {
            Operation::Write { lane, offset_bytes, data } => {
                for (skip_bytes, fragment) in data.fragments() {
                    let offset_bytes = offset_bytes + skip_bytes;
                    bulk.push(Message::Write { offset_bytes, signal: None }, fragment, false);
                }
                last_writes.insert(lane, bulk.last());
            }
            Operation::InboxFlag(order, flag) => self.raise(rank, order, flag),
            Operation::Put { segment, runs, data, reply } => {
                for (skip_bytes, fragment) in data.fragments() {
                    let is_last = skip_bytes + fragment.bytes().len() == data.bytes().len();
                    let message = Message::Put { segment, runs: runs.clone(), skip_bytes };
                    bulk.push(message, fragment, is_last);
                }
                let last = Position { rank, stream: Stream::Bulk, number: bulk.last() };
                self.deferred.push((vec![last], Deferred::Reply(reply)));
            }
            Operation::Ask { message, len_bytes, reply } => {
                let request = bulk.push(message, Payload::EMPTY, false);
                answers.insert(request, (Vec::with_capacity(len_bytes), len_bytes, reply));
            }
            Operation::Release { segment } => {
                bulk.push(Message::Release { segment }, Payload::EMPTY, false);
            }
        }
    }

    /// Notes how many messages `rank` has applied. Says whether that completed any [`Reply`].
    pub fn acknowledge(&mut self, rank: usize, acks: [u64; 2]) -> Result<bool, String> {
        let [control, bulk] = &mut self.peers[rank].queues;
        if !(control.acknowledge(acks[0])? | bulk.acknowledge(acks[1])?) {
            return Ok(false);
        }
        let mut has_replied = false;
        for (mut after, deferred) in std::mem::take(&mut self.deferred) {
            after.retain(|&position| self.is_unacked(position));
            match deferred {
                _ if !after.is_empty() => self.deferred.push((after, deferred)),
                Deferred::Reply(reply) => has_replied |= reply.set(Vec::new()).is_ok(),
                Deferred::InboxFlag(rank, order, flag) => self.raise(rank, order, flag),
            }
        }
        Ok(has_replied)
    }

    /// Takes in a part of `rank`'s answer. Says whether that completed its [`Reply`].
    pub fn answered(&mut self, rank: usize, request: u64, part: &[u8]) -> Result<bool, String> {
        let answers = &mut self.peers[rank].answers;
        let answer = answers
            .remove(&request)
            .filter(|(bytes, len_bytes, _)| bytes.len() + part.len() <= *len_bytes);
        let (mut bytes, len_bytes, reply) = answer.ok_or("an answer that was not asked for")?;
        bytes.extend_from_slice(part);
        if bytes.len() == len_bytes {
            return Ok(reply.set(bytes).is_ok());
        }
        answers.insert(request, (bytes, len_bytes, reply));
        Ok(false)
    }

    /// Whether `rank` has all that is meant for it.
    pub fn is_delivered(&self, rank: usize) -> bool {
        self.unacked_ends(rank).is_empty() && self.deferred_flags_await(rank).is_empty()
    }

    /// Sends a copy of the flag behind each message that it must follow. The last copy to arrive
    /// finds them all applied, and raises it.
    fn raise(&mut self, rank: usize, order: Order, flag: InboxFlag) {
        let after = match order {
            Order::Urgent => Vec::new(),
            Order::Lane(lane) => self.unacked_writes(lane, rank),
            Order::Last => match self.deferred_flags_await(rank) {
                awaited if awaited.is_empty() => self.unacked_ends(rank),
                awaited => {
                    return self.deferred.push((awaited, Deferred::InboxFlag(rank, order, flag)));
                }
            },
        };
        let is_relayed = after.iter().any(|position| position.rank != rank);
        // A lane's signal has neither a text nor a reply, so it can ride on the write itself.
        if let (Order::Lane(_), &[Position { number, .. }], false) = (order, &*after, is_relayed)
            && let Some(Message::Write { signal: signal @ None, .. }) =
                self.queue(rank, Stream::Bulk).never_sent(number)
        {
            *signal = Some((flag.index, flag.value));
            return;
        }
        let mut routes: Vec<_> = after.iter().map(|one| (one.rank, one.stream)).collect();
        routes.extend(after.is_empty().then_some((rank, Stream::Control)));
        let (index, value) = (flag.index, flag.value);
        let wants_ack = is_relayed || flag.reply.is_some();
        let send = |(via, stream)| {
            let message = Message::InboxFlag { rank, index, value, after: after.clone() };
            let number = self.queue(via, stream).push(message, flag.text.clone(), wants_ack);
            Position { rank: via, stream, number }
        };
        let copies = routes.into_iter().map(send).collect();
        if is_relayed {
            // A rank may finish and exit before it has relayed a flag, so one also goes directly.
            self.deferred.push((after, Deferred::InboxFlag(rank, Order::Urgent, flag)));
        } else if let Some(reply) = flag.reply {
            self.deferred.push((copies, Deferred::Reply(reply)));
        }
    }

    /// The lane's latest write to each rank on `rank`'s host, where it may still be under way.
    fn unacked_writes(&self, lane: usize, rank: usize) -> Vec<Position> {
        let latest = self.hosts.beside(rank, self.peers.len()).filter_map(|rank| {
            let number = *self.peers[rank].last_writes.get(&lane)?;
            Some(Position { rank, stream: Stream::Bulk, number })
        });
        latest.filter(|&position| self.is_unacked(position)).collect()
    }

    /// The same for the latest message on each stream to `rank`.
    fn unacked_ends(&self, rank: usize) -> Vec<Position> {
        let ends = STREAMS.into_iter().zip(&self.peers[rank].queues);
        let ends = ends.map(|(stream, queue)| Position { rank, stream, number: queue.last() });
        ends.filter(|&position| self.is_unacked(position)).collect()
    }

    fn deferred_flags_await(&self, rank: usize) -> Vec<Position> {
        let is_for_rank =
            |deferred: &_| matches!(*deferred, Deferred::InboxFlag(to, ..) if to == rank);
        self.deferred
            .iter()
            .filter(|one| is_for_rank(&one.1))
            .flat_map(|one| one.0.clone())
            .collect()
    }

    fn is_unacked(&self, Position { rank, stream, number }: Position) -> bool {
        number > self.peers[rank].queues[stream as usize].acked
    }
}
