//! The connection to one peer on another host, and its repair (rule 11).
//!
//! Each end has a worker for this link alone, and a generation. To connect or reconnect, an end
//! drops its worker, makes one of the next generation, and sends a handshake with its address to a
//! worker of the peer's that never changes: the listener. The peer answers in kind. An end that has
//! the peer's handshake of its own generation thus knows that both older workers are gone.

use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::mailbox::Slot;
use super::ucx::{Context, Endpoint, Request, Result, Worker};
use super::{Contact, Health};
use crate::Retries;

/// How long a peer that has taken our handshake, and so is running, may take to send its own.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

static TRIAL: [u8; 8] = [0; 8];

#[derive(Serialize, Deserialize)]
pub struct Handshake {
    pub rank: usize,
    /// Whom it is for, in case another team's listener now has the port.
    pub listener: Vec<u8>,
    generation: u64,
    address: Vec<u8>,
}

pub struct Link {
    context: Rc<Context>,
    pub rank: usize,
    me: usize,
    pub contact: Contact,
    retries: Retries,
    pub generation: u64,
    /// How often it has failed since it last did any good.
    faults: u32,
    state: State,
    pub health: Health,
}

enum State {
    /// With the time of the next attempt, if there is to be one. The peer may make one at any time.
    Down(Option<Instant>),
    Live(Box<Session>),
}

struct Session {
    /// Takes our handshake. Its connection then stays idle, so keep-alive probes find a cut link.
    control: Worker,
    delivery: Delivery,
    /// It is left alone until it has its endpoints. UCX 1.13 aborts if a connection breaks in the
    /// middle of a handshake that only the other end has begun.
    worker: Worker,
    /// For our data, and for all that is small. The peer's data has a third, so neither its
    /// confirmations nor any signal queue behind data.
    endpoints: Option<[Endpoint; 2]>,
    /// Puts that show that the endpoints work.
    trials: Vec<Request>,
}

#[derive(Clone, Copy)]
enum Delivery {
    Flying(Request),
    Landed(Instant),
}

impl Link {
    pub fn new(
        context: &Rc<Context>,
        [me, rank]: [usize; 2],
        contact: Contact,
        retries: Retries,
    ) -> Self {
        let (context, state) = (Rc::clone(context), State::Down(Some(Instant::now())));
        let health = Health::Connecting;
        Self { context, rank, me, contact, retries, generation: 0, faults: 0, state, health }
    }

    /// The worker, with its endpoints for data and for signals, if they are known to work.
    pub fn way(&mut self) -> Option<(&mut Worker, [Endpoint; 2])> {
        let session = self.session().filter(|session| session.trials.is_empty())?;
        Some((&mut session.worker, session.endpoints?))
    }

    /// The workers that need progress.
    pub fn workers(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.session().into_iter().flat_map(|Session { control, worker, endpoints, .. }| {
            endpoints.map(|_| worker).into_iter().chain([control])
        })
    }

    /// Notes that the link has done what was asked of it.
    pub fn succeed(&mut self) {
        self.faults = 0;
    }

    /// Drops the connection. Most resets are mended at once, so the first attempt is free.
    pub fn fail(&mut self, reason: &str, may_retry: bool) {
        let Retries { count, interval } = self.retries;
        let pause = if self.faults == 0 { Duration::ZERO } else { interval };
        let goes_on = may_retry && count > 0 && self.faults <= count;
        let next = Instant::now().checked_add(pause).filter(|_| goes_on);
        (self.state, self.faults) = (State::Down(next), self.faults.saturating_add(1));
        if next.is_none() {
            self.health = Health::Lost(format!("{reason}; SHMEM_OPS_RETRIES is {count}"));
        }
    }

    pub fn receive(&mut self, handshake: &Handshake) -> Result<()> {
        if handshake.generation > self.generation {
            self.call(handshake.generation)?;
        }
        let (State::Live(session), true) =
            (&mut self.state, handshake.generation == self.generation)
        else {
            return Ok(());
        };
        if session.endpoints.is_some() {
            return Ok(());
        }
        // UCX pairs the two ends' endpoints in the order in which they are made.
        let mut connect = || {
            let (key, place) = (&self.contact.mailbox, [Slot::Trial.offset_bytes(self.me)]);
            let endpoint = session.worker.connect(&handshake.address)?;
            let trial = (&raw const TRIAL[..]).cast_mut();
            // SAFETY: a put only reads its source, which is static.
            let flight = unsafe { session.worker.transfer(endpoint, key, &place, trial, false) }?;
            session.trials.push(flight);
            Result::Ok(endpoint)
        };
        let (upward, downward, signals) = (connect()?, connect()?, connect()?);
        session.endpoints = Some([if self.me < self.rank { upward } else { downward }, signals]);
        Ok(())
    }

    /// Takes the next step toward a working connection. Says whether it has just come to work.
    pub fn tend(&mut self) -> Result<bool> {
        if matches!(self.state, State::Down(Some(due)) if Instant::now() >= due) {
            self.call(self.generation + 1)?;
        }
        let State::Live(session) = &mut self.state else { return Ok(false) };
        session.control.check().and(session.worker.check())?;
        match session.delivery {
            Delivery::Flying(flight) if session.control.has_landed(flight)? => {
                session.delivery = Delivery::Landed(Instant::now());
            }
            Delivery::Landed(at) if session.endpoints.is_none() && at.elapsed() > ANSWER_WITHIN => {
                return Err("it does not connect back".into());
            }
            _ => {}
        }
        let Some([data, _]) = session.endpoints.filter(|_| !session.trials.is_empty()) else {
            return Ok(false);
        };
        while let Some(&trial) = session.trials.last() {
            if !session.worker.has_landed(trial)? {
                return Ok(false);
            }
            session.trials.pop();
        }
        self.health = Health::Up { bytes_per_s: session.worker.rate(data)? };
        Ok(true)
    }

    fn session(&mut self) -> Option<&mut Session> {
        match &mut self.state {
            State::Live(session) => Some(session),
            State::Down(_) => None,
        }
    }

    /// Starts a generation.
    fn call(&mut self, generation: u64) -> Result<()> {
        (self.state, self.generation) = (State::Down(None), generation);
        let (mut control, worker) = (Worker::new(&self.context)?, Worker::new(&self.context)?);
        let (listener, address) = (self.contact.listener.clone(), worker.address.clone());
        let handshake =
            serde_json::to_vec(&Handshake { rank: self.me, listener, generation, address });
        let listener = control.connect(&self.contact.listener)?;
        let delivery =
            Delivery::Flying(control.post(listener, handshake.expect("it is plain data"))?);
        let session = Session { control, delivery, worker, endpoints: None, trials: Vec::new() };
        self.state = State::Live(Box::new(session));
        Ok(())
    }
}
