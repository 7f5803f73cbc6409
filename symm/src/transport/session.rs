//! A rank's end of its exchanges with other hosts, whatever carries them. It applies each message
//! that it is handed exactly once, after checking its bounds (rules 11 and 12).

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::message::{Body, Envelope, Message, Payload, Position, STREAMS, Stream};
use super::outbox::Outbox;
use crate::Hosts;
use crate::memory::heap::Heaps;
use crate::memory::mapping::Mapping;
use crate::protocol::control::Inbox;

pub struct Session {
    pub rank: usize,
    hosts: Hosts,
    heaps: Arc<Heaps>,
    pub outbox: Outbox,
    /// A bit for each peer that waits for an acknowledgement.
    acks_owed: u64,
    /// Each stays mapped while any rank may use it, and has a bit for each of those.
    segments: HashMap<u64, (Arc<Mapping>, u64)>,
}

impl Session {
    pub fn new(rank: usize, hosts: Hosts, heaps: Arc<Heaps>) -> Self {
        let outbox = Outbox::new(hosts, heaps.layout.ranks);
        Self { rank, hosts, heaps, outbox, acks_owed: 0, segments: HashMap::new() }
    }

    /// Opens this rank's part of a segment to other hosts, until they and it have released it.
    pub fn export(&mut self, segment: u64, mapping: Arc<Mapping>) {
        let remote = (0..self.heaps.layout.ranks).filter(|&rank| !self.is_local(rank));
        let users = remote.fold(1 << self.rank, |users, rank| users | 1 << rank);
        self.segments.insert(segment, (mapping, users));
    }

    /// Notes that the ranks with a bit in `ranks` are done with the segment.
    pub fn release(&mut self, segment: u64, ranks: u64) {
        self.segments.entry(segment).and_modify(|(_, users)| *users &= !ranks);
        self.segments.retain(|_, (_, users)| *users != 0);
    }

    /// What there is to send to `rank` on `stream`.
    pub fn next(&mut self, rank: usize, stream: Stream) -> Option<(Body, Payload)> {
        let next = self.outbox.queue(rank, stream).next(stream);
        if stream == Stream::Bulk || self.acks_owed >> rank & 1 == 0 {
            return next;
        }
        self.acks_owed &= !(1 << rank);
        next.or(Some((Body::Ack, Payload::EMPTY)))
    }

    pub fn envelope(&self, rank: usize, token: u64, body: Body) -> Envelope {
        let acks = STREAMS.map(|stream| self.applied(rank, self.rank, stream).load(SeqCst));
        Envelope { token, sender: self.rank, acks, body }
    }

    /// The error describes a message that no sound peer would send. What is wrong is not applied.
    pub fn receive(&mut self, envelope: Envelope, payload: &[u8]) -> Result<(), String> {
        let Envelope { sender, acks, body, .. } = envelope;
        if self.outbox.acknowledge(sender, acks)? {
            self.wake(self.rank);
        }
        let Body::Numbered { stream, number, wants_ack, message } = body else {
            // Our last acknowledgement may have been lost with the peer's last connection.
            self.acks_owed |= u64::from(matches!(body, Body::Hello)) << sender;
            return Ok(());
        };
        self.acks_owed |= u64::from(wants_ack) << sender;
        let due = self.applied(sender, self.rank, stream).load(SeqCst) + 1;
        if number > due {
            return Err(format!("message {number} before message {due}"));
        }
        if number == due {
            self.apply(sender, number, message, payload)?;
            self.applied(sender, self.rank, stream).store(number, SeqCst);
        }
        Ok(())
    }

    /// `writer`'s inbox in the heap of `reader`, which is on this host.
    pub fn inbox(&self, writer: usize, reader: usize) -> &Inbox {
        &self.heaps.control(reader).inboxes[writer]
    }

    fn apply(
        &mut self,
        sender: usize,
        number: u64,
        message: Message,
        payload: &[u8],
    ) -> Result<(), String> {
        match message {
            Message::Ping => {}
            Message::Write { offset_bytes, signal } => {
                let range = self.heaps.layout.in_banks(offset_bytes, payload.len());
                let target = self.heaps.bytes(self.rank, range.ok_or("a write outside the banks")?);
                // SAFETY: the range is within the banks, and the sender's signals order it against
                // every other access (rules 2 and 4).
                unsafe {
                    target.cast::<u8>().copy_from_nonoverlapping(payload.as_ptr(), payload.len())
                };
                if let Some((index, value)) = signal {
                    self.inbox(sender, self.rank).raise(index, value, &[])?;
                    self.wake(self.rank);
                }
            }
            Message::InboxFlag { rank, index, value, after } => {
                if !after.iter().map(|one| one.rank).chain([rank]).all(|rank| self.is_local(rank)) {
                    return Err("a signal for another host".into());
                }
                // Each copy follows its own stream's part of `after`. All stores and loads of
                // these counts are sequentially consistent, so the last copy sees every one.
                let is_applied = |&Position { rank, stream, number }: &Position| {
                    self.applied(sender, rank, stream).load(SeqCst) >= number
                };
                if after.iter().all(is_applied) {
                    self.inbox(sender, rank).raise(index, value, payload)?;
                    self.wake(rank);
                }
            }
            Message::Put { segment, runs, skip_bytes } => {
                let written = self.segment(segment)?.write(self.rank, &runs, skip_bytes, payload);
                written.map_err(|error| error.to_string())?;
                self.wake(self.rank);
            }
            Message::Get { segment, runs } => {
                if runs.len_bytes() > self.heaps.layout.bank_bytes {
                    return Err("a get of more than a bank".into());
                }
                let read = self.segment(segment)?.read(self.rank, &runs);
                let data = Payload::from(read.map_err(|error| error.to_string())?);
                let queue = self.outbox.queue(sender, Stream::Bulk);
                for (skip_bytes, part) in data.fragments() {
                    // The acknowledgement frees the data.
                    let is_last = skip_bytes + part.bytes().len() == runs.len_bytes();
                    queue.push(Message::Answer { request: number }, part, is_last);
                }
            }
            Message::Update { segment, word, update } => {
                let old = self.segment(segment)?.update(self.rank, word, update);
                let old = old.map_err(|error| error.to_string())?.to_le_bytes().to_vec();
                let queue = self.outbox.queue(sender, Stream::Control);
                queue.push(Message::Answer { request: number }, old.into(), false);
                self.wake(self.rank);
            }
            Message::Answer { request } => {
                if self.outbox.answered(sender, request, payload)? {
                    self.wake(self.rank);
                }
            }
            Message::Release { segment } => self.release(segment, 1 << sender),
        }
        Ok(())
    }

    fn segment(&self, segment: u64) -> Result<&Mapping, &'static str> {
        self.segments.get(&segment).map(|entry| &*entry.0).ok_or("a use of a freed tensor")
    }

    fn applied(&self, writer: usize, reader: usize, stream: Stream) -> &AtomicU64 {
        &self.inbox(writer, reader).applied[stream as usize]
    }

    fn is_local(&self, rank: usize) -> bool {
        rank < self.heaps.layout.ranks && self.hosts.together(self.rank, rank)
    }

    fn wake(&self, rank: usize) {
        self.heaps.control(rank).doorbell.ring();
    }
}
