//! The progress thread. It makes every call to UCX, and sleeps while there is nothing to do.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::rand::{GetRandomFlags, getrandom};

use super::link::Link;
use super::message::{Body, Envelope};
use super::moderation::Moderator;
use super::session::Session;
use super::sockets::Sockets;
use super::ucx::{Context, Result, Worker, check_for_a_port};
use super::{Command, Contact, Network, Setup, Shared};
use crate::Retries;

/// How long a rank that leaves tries to deliver its last messages.
const DRAIN_WITHIN: Duration = Duration::from_millis(500);
/// Headers and acknowledgements are smaller than this, and say nothing of the link's rate.
const CONTROL_BYTES: usize = 4 << 10;

pub struct Driver {
    links: BTreeMap<usize, Link>,
    /// Makes the links' connections. With a worker for each direction, UCX never has to merge
    /// connections that two ranks open to each other at once.
    sender: Rc<Worker>,
    /// Accepts the peers'.
    receiver: Rc<Worker>,
    sockets: Sockets,
    session: Session,
    pub contact: Contact,
    retries: Retries,
    has_rdma: bool,
    moderator: Moderator,
    shared: Arc<Shared>,
}

impl Driver {
    pub fn new(setup: Setup, shared: Arc<Shared>) -> Result<Self> {
        let Setup { rank, heaps, hosts, retries, network } = setup;
        let (context, mut sockets) = (Context::new(&network)?, Sockets::new());
        let mut start = || {
            check_for_a_port()?;
            sockets.adopt_listeners(|| Worker::new(&context), |worker| &worker.address)
        };
        let workers = start().and_then(|sender| Ok((sender, start()?)));
        let (sender, receiver) = workers.map_err(|why| format!("UCX cannot start ({why})"))?;
        let mut token = [0; 8];
        getrandom(&mut token, GetRandomFlags::empty()).map_err(|error| error.to_string())?;
        let (address, token) = (receiver.address.clone(), u64::from_ne_bytes(token));
        let contact = Contact { address, token, listeners: sockets.listeners() };
        let has_rdma = network == Network::Rdma;
        let (links, session) = (BTreeMap::new(), Session::new(rank, hosts, heaps));
        let moderator = Moderator::new();
        Ok(Self {
            links,
            sender,
            receiver,
            sockets,
            session,
            contact,
            retries,
            has_rdma,
            moderator,
            shared,
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let mut deadline = None;
        loop {
            // Commands come first: a peer may use a segment as soon as it is exported.
            for command in commands.try_iter() {
                self.obey(command, &mut deadline);
            }
            self.receive();
            self.sender.progress(&mut |_, _| ());
            let has_more = self.send();
            if deadline.is_some_and(|at| self.is_drained() || Instant::now() >= at) {
                return;
            }
            let attempts = self.links.values().filter_map(Link::due);
            self.sleep(if has_more {
                Some(Instant::now())
            } else {
                attempts.chain(deadline).min()
            });
        }
    }

    fn obey(&mut self, command: Command, deadline: &mut Option<Instant>) {
        match command {
            Command::Connect(contacts) => {
                for (rank, contact) in contacts {
                    self.sockets.add_peer(&contact.listeners);
                    self.links.insert(rank, Link::new(rank, contact, self.retries, self.has_rdma));
                }
            }
            Command::Submit(rank, operation) => self.session.outbox.submit(rank, operation),
            Command::Export(segment, mapping) => self.session.export(segment, mapping),
            Command::Release(segment, ranks) => self.session.release(segment, ranks),
            Command::Stop => _ = deadline.get_or_insert(Instant::now() + DRAIN_WITHIN),
        }
    }

    fn receive(&mut self) {
        // Until there are links, the peers' first messages wait in their sockets.
        if self.links.is_empty() || self.receiver.is_armed() {
            return;
        }
        let (mut has_new_sockets, mut has_message, mut received_bytes) = (false, false, 0);
        self.receiver.progress(&mut |header, payload| {
            (has_message, received_bytes) = (true, received_bytes + payload.len());
            // What is meant for a team that had this port before has another token.
            let Ok(envelope) = postcard::from_bytes::<Envelope>(header) else { return };
            let link = self.links.get_mut(&envelope.sender);
            let Some(link) = link.filter(|_| envelope.token == self.contact.token) else { return };
            has_new_sockets |= matches!(envelope.body, Body::Hello);
            match envelope.body {
                Body::Close(_) if link.is_lost() => {}
                Body::Close(reason) => link.lose(reason, false),
                Body::Hello if link.is_lost() => link.repeat_close(),
                _ => {
                    if let Err(what) = self.session.receive(envelope, payload)
                        && !link.is_lost()
                    {
                        link.lose(format!("a bad message came: {what}"), true);
                    }
                }
            }
        });
        // Over RDMA no kernel collects what comes.
        let is_control = has_message && received_bytes < CONTROL_BYTES;
        if !self.has_rdma && !is_control {
            self.moderator.note_received(received_bytes, Instant::now());
        }
        if has_new_sockets {
            self.sockets.close_on_exec();
        }
    }

    /// Says whether there is more to send at once.
    fn send(&mut self) -> bool {
        let (mut has_more, endpoints_made) = (false, self.sender.endpoints_made());
        for (&rank, link) in &mut self.links {
            has_more |= link.advance(&self.sender, &mut self.session);
            self.shared.report(rank, &link.health);
        }
        if self.sender.endpoints_made() > endpoints_made {
            self.sockets.close_on_exec();
        }
        has_more
    }

    fn is_drained(&self) -> bool {
        self.links
            .iter()
            .all(|(&rank, link)| link.is_lost() || self.session.outbox.is_delivered(rank))
    }

    /// Waits until a command comes, a worker has something to do, or it is `until`.
    fn sleep(&self, until: Option<Instant>) {
        let pause = self
            .moderator
            .pause(&self.shared.activity, Instant::now())
            .filter(|_| self.receiver.is_armed());
        let receives = !self.links.is_empty() && pause.is_none();
        let until = until.into_iter().chain(pause).min();
        let workers = &[&self.sender, &self.receiver][..1 + usize::from(receives)];
        let mut fds = vec![PollFd::new(&self.shared.wakeup, PollFlags::IN)];
        fds.extend(workers.iter().map(|one| PollFd::from_borrowed_fd(one.fd(), PollFlags::IN)));
        let timeout = match workers.iter().all(|worker| worker.is_armed()) {
            true => until.map(|at| at.saturating_duration_since(Instant::now())),
            false => Some(Duration::ZERO),
        };
        // An interrupted wait is as good as a finished one.
        let _ =
            poll(&mut fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(&self.shared.wakeup, &mut [0; 8]);
            self.shared.is_woken.swap(false, SeqCst);
        }
        let ready = workers.iter().zip(&fds[1..]).filter(|(_, fd)| !fd.revents().is_empty());
        ready.for_each(|(worker, _)| worker.disarm());
    }
}
