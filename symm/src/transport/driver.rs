//! The network's thread. It makes every call to UCX, and sleeps while there is nothing to do.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::link::{Handshake, Link};
use super::mailbox::{self, Mailbox, Post, Slot};
use super::remote_ops::RemoteOps;
use super::transfer::Earlier;
use super::ucx::{Context, Region, Request, Result, Worker};
use super::{Action, Command, Contact, Health, Reply, Setup, Shared, Transfer};
use crate::protocol::control::{Inbox, State};

/// How soon it notices that a retry is due.
const TICK: Duration = Duration::from_millis(20);

/// The shortest and the longest sleep where a message may come without waking it.
const RDMA_NAPS: [Duration; 2] = [Duration::from_micros(5), Duration::from_millis(2)];

/// How long a rank that leaves tries to get its last words across.
const PARTING: Duration = Duration::from_millis(500);

/// The workers come first, so that they go before any memory that they can reach.
pub struct Driver {
    links: BTreeMap<usize, Link>,
    listener: Worker,
    /// What is not known to have arrived, oldest first.
    queue: Vec<Queued>,
    ops: RemoteOps,
    /// How many signals we have posted, and the number of the last that we have read in each slot.
    signals_posted: u64,
    signals_read: Vec<[u64; Inbox::FLAGS]>,
    /// When a message last came or went.
    last_message: Instant,
    regions: [Region; 2],
    context: Rc<Context>,
    mailbox: Mailbox,
    setup: Setup,
    shared: Arc<Shared>,
}

struct Queued {
    transfer: Transfer,
    /// Its flight, which counts only in that generation of the link.
    flight: Option<(u64, Request)>,
}

impl Driver {
    pub fn new(setup: Setup, shared: Arc<Shared>) -> Result<Self> {
        super::sockets::keep_from_forks();
        let context = Context::new(setup.devices.as_deref(), setup.has_rdma)?;
        let (heaps, mailbox) = (&setup.heaps, Mailbox::new(setup.heaps.layout.ranks));
        let heap = (heaps.heap(setup.rank).as_ptr(), heaps.layout.heap_bytes);
        // SAFETY: both take any bytes, and the driver keeps them until its workers are gone.
        let expose = |(start, len_bytes)| unsafe { context.expose(start, len_bytes) };
        let start = || Ok(([expose(heap)?, expose(mailbox.memory())?], Worker::new(&context)?));
        let (regions, listener) =
            start().map_err(|why: String| format!("UCX cannot start ({why})"))?;
        let (links, queue, ops) = Default::default();
        let signals_read = vec![[0; Inbox::FLAGS]; heaps.layout.ranks];
        Ok(Self {
            links,
            listener,
            queue,
            ops,
            signals_posted: 0,
            signals_read,
            last_message: Instant::now(),
            regions,
            context,
            mailbox,
            setup,
            shared,
        })
    }

    pub fn contact(&self) -> Contact {
        let [heap, mailbox] = self.regions.each_ref().map(|one| Arc::new(one.key.clone()));
        Contact { listener: self.listener.address.clone(), heap, mailbox }
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let mut stopped: Option<Instant> = None;
        while stopped.is_none_or(|at| self.has_last_words() && at.elapsed() < PARTING) {
            self.sleep();
            for command in commands.try_iter() {
                match command {
                    Command::Stop => stopped = Some(Instant::now()),
                    command => self.obey(command),
                }
            }
            self.workers().for_each(Worker::progress);
            self.read_signals();
            self.tend_links();
            self.advance();
            self.setup.heaps.control(self.setup.rank).doorbell.ring();
        }
    }

    fn has_last_words(&self) -> bool {
        let is_heard = |rank| !matches!(self.links[&rank].health, Health::Lost(_));
        self.queue.iter().any(|queued| is_heard(queued.transfer.rank))
    }

    fn obey(&mut self, command: Command) {
        let me = self.setup.rank;
        match command {
            Command::Connect(contacts) => {
                let link = |(rank, contact)| {
                    (rank, Link::new(&self.context, [me, rank], contact, self.setup.retries))
                };
                self.links = contacts.into_iter().map(link).collect();
            }
            Command::Transfer(transfer) => self.queue.push(Queued { transfer, flight: None }),
            Command::Signal { rank, stream, index, value, reply } => {
                self.signals_posted += 1;
                let (slot, text) = (Slot::Flag(index), value.to_ne_bytes().into());
                self.post(Post { rank, slot, stream, number: self.signals_posted, text }, reply);
            }
            Command::RemoteOp(rank, op, reply) => self.ops.add(rank, op, reply),
            Command::Export(segment, mapping, answer) => {
                let (start, len_bytes) = mapping.part(me);
                // SAFETY: a segment takes any bytes, and stays mapped until every peer has let go.
                let region = unsafe { self.context.expose(start, len_bytes) };
                let key = region.as_ref().map(|one| one.key.clone()).map_err(Clone::clone);
                let holders = self.links.keys().fold(1 << me, |ranks, rank| ranks | 1 << rank);
                let _ = region.map(|one| self.ops.export(segment, one, mapping, holders));
                let _ = answer.send(key);
            }
            Command::Release(segment, ranks) => self.ops.release(segment, ranks),
            Command::Stop => unreachable!("the loop sees to it"),
        }
    }

    /// Copies the peers' new signals to where this rank's threads look for them.
    fn read_signals(&mut self) {
        for &rank in self.links.keys() {
            // A status says that earlier signals are there, so it is read first and stored last.
            let read =
                |index| self.mailbox.read(rank, Slot::Flag(index), self.signals_read[rank][index]);
            let messages: Vec<_> = (0..Inbox::FLAGS).rev().map(read).collect();
            let flags = self.setup.inbox(rank).flags().zip(&mut self.signals_read[rank]);
            for ((flag, last), message) in flags.zip(messages.into_iter().rev()) {
                if let Some((number, Ok(value))) = message.map(|(n, text)| (n, text.try_into())) {
                    flag.store(u64::from_ne_bytes(value), Ordering::Release);
                    (*last, self.last_message) = (number, Instant::now());
                }
            }
        }
    }

    fn read_handshakes(&mut self) {
        for message in self.listener.take_messages() {
            if let Ok(handshake) = serde_json::from_slice::<Handshake>(&message)
                && handshake.listener == self.listener.address
                && let Some(link) = self.links.get_mut(&handshake.rank)
                && let Err(reason) = link.receive(&handshake)
            {
                fail(link, &reason, &self.setup);
            }
        }
    }

    fn tend_links(&mut self) {
        let (me, mut posts) = (self.setup.rank, Vec::new());
        // A peer's first handshake may come before we have been told to meet it.
        if !self.links.is_empty() {
            self.read_handshakes();
        }
        for link in self.links.values_mut() {
            match link.tend() {
                Ok(true) if self.queue.iter().all(|one| one.transfer.rank != link.rank) => {
                    link.succeed()
                }
                Ok(_) => {}
                Err(reason) => fail(link, &reason, &self.setup),
            }
            self.shared.report(link.rank, &link.health);
            posts.extend(self.ops.exchange([me, link.rank], &self.mailbox));
        }
        for post in posts {
            self.post(post, None);
        }
    }

    fn post(&mut self, Post { rank, slot, stream, number, text }: Post, reply: Option<Reply>) {
        let message = Action::Signal(mailbox::message(number, &text));
        let (key, place) = (&self.links[&rank].contact.mailbox, slot.offset_bytes(self.setup.rank));
        self.queue.push(Queued {
            transfer: Transfer { reply, ..Transfer::new(rank, stream, key, place, message) },
            flight: None,
        });
        self.last_message = Instant::now();
    }

    /// Retires the transfers that have landed, and starts those that may, anew if need be.
    fn advance(&mut self) {
        let (Self { queue, links, setup, .. }, mut earlier) = (self, Earlier::default());
        queue.retain_mut(|queued| {
            let link = links.get_mut(&queued.transfer.rank).expect("the peer is on another host");
            let outcome = queued.advance(link, &mut earlier, setup);
            let has_landed = outcome.inspect_err(|reason| fail(link, reason, setup)) == Ok(true);
            if has_landed {
                link.succeed();
                queued.answer();
            }
            !has_landed
        });
    }

    fn workers(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.links.values_mut().flat_map(Link::workers).chain([&mut self.listener])
    }

    /// Waits until a command comes or a worker has something to do, and wakes those that have.
    fn sleep(&mut self) {
        let nap = (self.last_message.elapsed() / 8).clamp(RDMA_NAPS[0], RDMA_NAPS[1]);
        let (shared, nap) =
            (Arc::clone(&self.shared), if self.setup.has_rdma { nap } else { TICK });
        let mut workers: Vec<_> = self.workers().collect();
        let is_idle = workers.iter().all(|worker| worker.is_idle());
        let fds = workers.iter().map(|worker| PollFd::from_borrowed_fd(worker.fd(), PollFlags::IN));
        let mut fds: Vec<_> = fds.chain([PollFd::new(&shared.bell, PollFlags::IN)]).collect();
        // An interrupted wait is as good as a finished one.
        let _ = poll(
            &mut fds,
            Timespec::try_from(if is_idle { nap } else { Duration::ZERO }).ok().as_ref(),
        );
        let mut ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            let _ = rustix::io::read(&shared.bell, &mut [0; 8]);
        }
        workers.iter_mut().zip(ready).filter(|pair| pair.1).for_each(|pair| pair.0.wake());
    }
}

fn fail(link: &mut Link, reason: &str, setup: &Setup) {
    link.fail(reason, !matches!(setup.inbox(link.rank).status.state(), State::Left));
}

impl Setup {
    fn inbox(&self, writer: usize) -> &Inbox {
        &self.heaps.control(self.rank).inboxes[writer]
    }
}

impl Queued {
    /// Says whether it has landed. If not, it is among the `earlier` ones from now on.
    fn advance(&mut self, link: &mut Link, earlier: &mut Earlier, setup: &Setup) -> Result<bool> {
        let generation = link.generation;
        let flight = self.flight.filter(|flight| flight.0 == generation).map(|flight| flight.1);
        let Some((worker, [data, signals])) = link.way() else {
            earlier.admit(&self.transfer, &setup.hosts);
            return Ok(false);
        };
        let landed = flight.map_or(Ok(false), |flight| worker.has_landed(flight));
        if landed == Ok(true) || !earlier.admit(&self.transfer, &setup.hosts) || flight.is_some() {
            return landed;
        }
        let endpoint = if self.transfer.is_bulk() { data } else { signals };
        let Transfer { key, offsets_bytes, action, .. } = &mut self.transfer;
        let is_get = matches!(action, Action::Get(_));
        let local = match action {
            Action::Send(range) => setup.heaps.bytes(setup.rank, range.clone()),
            Action::Put(bytes) | Action::Signal(bytes) | Action::Get(bytes) => &mut **bytes,
        };
        // SAFETY: the heap outlives the workers, and a transfer stays in the queue, untouched,
        // until it has landed or they are gone.
        let flight = unsafe { worker.transfer(endpoint, key, offsets_bytes, local, is_get) }?;
        self.flight = Some((generation, flight));
        Ok(false)
    }

    fn answer(&mut self) {
        let read = match &mut self.transfer.action {
            Action::Get(bytes) => std::mem::take(bytes),
            _ => Vec::new(),
        };
        let _ = self.transfer.reply.take().map(|reply| reply.set(read));
    }
}
