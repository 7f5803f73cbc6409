//! The connections to one peer on another host, and their repair (rule 11).
//!
//! They only send. The peer has its own for the other direction, so each end reconnects alone.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::message::{Body, FRAGMENT_BYTES, Message, Payload, STREAMS, Stream};
use super::session::Session;
use super::ucx::{Endpoint, Result, Worker};
use super::{Contact, Health};
use crate::Retries;
use crate::protocol::control::State;

/// How many messages a stream sends before the others, and the receiving, get their turn.
const BURST: usize = 8;

/// Some settings of UCX's keep it from ever sending a message at once. A first connection that
/// takes this long is therefore made again, with endpoints that let UCX queue.
const QUEUE_AFTER: Duration = Duration::from_secs(10);

/// More than any fragment with its envelope, so that a link which has carried this can carry all.
const FIRST_PING_BYTES: usize = FRAGMENT_BYTES + (2 << 10);

pub struct Link {
    rank: usize,
    pub contact: Contact,
    retries: Retries,
    /// One for each stream, and one that stays idle, as TCP probes only those for a cut link.
    /// A lost link has at most one, to tell the peer.
    endpoints: Vec<Endpoint>,
    /// When to connect, if that is due.
    next_attempt: Option<Instant>,
    /// When to let UCX queue, should the link not be up by then. `None` if it may already.
    queue_from: Option<Instant>,
    /// How often it has failed since a bulk message last got through, and that message's number.
    faults: u32,
    bulk_acked: u64,
    pub health: Health,
}

impl Link {
    pub fn new(rank: usize, contact: Contact, retries: Retries, may_queue: bool) -> Self {
        Self {
            rank,
            contact,
            retries,
            endpoints: Vec::new(),
            next_attempt: Some(Instant::now()),
            queue_from: (!may_queue).then(|| Instant::now() + QUEUE_AFTER),
            faults: 0,
            bulk_acked: 0,
            health: Health::Connecting,
        }
    }

    /// When it next has something to do, unless an event comes first.
    pub fn due(&self) -> Option<Instant> {
        self.next_attempt.or(self.queue_from.filter(|_| self.health == Health::Connecting))
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.health, Health::Lost(_))
    }

    /// Gives the link up for good. With `tell_peer`, makes one attempt to say so, as the peer's
    /// own connections may still work, and it would wait in vain.
    pub fn lose(&mut self, reason: String, tell_peer: bool) {
        self.endpoints.clear();
        (self.health, self.next_attempt) = (Health::Lost(reason), tell_peer.then(Instant::now));
    }

    /// Connects if that is due, and sends what it can. Says whether it could send more at once.
    pub fn advance(&mut self, worker: &Rc<Worker>, session: &mut Session) -> bool {
        self.try_advance(worker, session).unwrap_or_else(|reason| {
            self.fail(&reason, session);
            false
        })
    }

    fn try_advance(&mut self, worker: &Rc<Worker>, session: &mut Session) -> Result<bool> {
        if self.due().is_some_and(|due| Instant::now() >= due) {
            if self.next_attempt.take().is_none() {
                self.queue_from = None;
            }
            self.connect(worker, session)?;
        }
        let bulk_acked = session.outbox.queue(self.rank, Stream::Bulk).acked;
        if bulk_acked > self.bulk_acked {
            (self.bulk_acked, self.faults) = (bulk_acked, 0);
        }
        for endpoint in &mut self.endpoints {
            endpoint.check().and_then(|()| endpoint.is_ready())?;
        }
        if self.endpoints.is_empty() || self.is_lost() {
            return Ok(false);
        }
        if self.health == Health::Connecting && bulk_acked > 0 {
            self.health = Health::Up { bytes_per_s: self.endpoints[Stream::Bulk as usize].rate()? };
        }
        let mut has_more = false;
        for stream in STREAMS {
            has_more |= self.send_burst(stream, session)?;
        }
        Ok(has_more)
    }

    fn send_burst(&mut self, stream: Stream, session: &mut Session) -> Result<bool> {
        let endpoint = &mut self.endpoints[stream as usize];
        for _ in 0..BURST {
            let next = endpoint.is_ready()?.then(|| session.next(self.rank, stream));
            let Some((body, payload)) = next.flatten() else { return Ok(false) };
            endpoint.send(&session.envelope(self.rank, self.contact.token, body), payload)?;
        }
        Ok(true)
    }

    fn connect(&mut self, worker: &Rc<Worker>, session: &mut Session) -> Result<()> {
        let first_messages = match &self.health {
            Health::Lost(reason) => vec![Body::Close(reason.clone())],
            _ => vec![Body::Hello, Body::Hello, Body::Hello],
        };
        self.endpoints.clear();
        for body in first_messages {
            let mut endpoint = worker.connect(&self.contact.address, self.queue_from.is_none())?;
            endpoint
                .send(&session.envelope(self.rank, self.contact.token, body), Payload::EMPTY)?;
            self.endpoints.push(endpoint);
        }
        STREAMS.into_iter().for_each(|stream| session.outbox.queue(self.rank, stream).rewind());
        let bulk = session.outbox.queue(self.rank, Stream::Bulk);
        let padding = vec![0; if bulk.last() == 0 { FIRST_PING_BYTES } else { 0 }];
        bulk.push(Message::Ping, padding.into(), true);
        Ok(())
    }

    /// Drops the connections. Most resets are repaired at once, so the first attempt is free.
    fn fail(&mut self, reason: &str, session: &Session) {
        self.endpoints.clear();
        if self.is_lost() {
            return;
        }
        let Retries { count, interval } = self.retries;
        let has_left = matches!(session.inbox(self.rank, session.rank).status.state(), State::Left);
        let pause = if self.faults == 0 { Duration::ZERO } else { interval };
        let goes_on = !has_left && count > 0 && self.faults <= count;
        self.next_attempt = Instant::now().checked_add(pause).filter(|_| goes_on);
        self.faults = self.faults.saturating_add(1);
        if self.next_attempt.is_none() {
            self.lose(format!("{reason}; SHMEM_OPS_RETRIES is {count}"), !has_left);
        }
    }

    /// A message from the peer shows that it does not know yet that the link is lost.
    pub fn repeat_close(&mut self) {
        self.next_attempt = self.endpoints.is_empty().then(Instant::now);
    }
}
