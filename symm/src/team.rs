//! A connected team, and the sequence of its calls.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crate::control::{Control, Inbox, Intent};
use crate::heap::Heaps;
use crate::signal::{RENEWAL_EPOCHS, Stamp};
use crate::{Call, Error, Patience, Result};

/// One rank's membership of a team. All ranks make the same calls in the same order.
pub struct Team {
    rank: usize,
    pub(crate) heaps: Arc<Heaps>,
    pub(crate) patience: Arc<Patience>,
    /// The number of the latest call, from 1.
    pub(crate) epoch: u64,
    /// Whether every peer is known to have started the latest call.
    all_started: bool,
    failure: Option<Error>,
}

impl Team {
    pub(crate) fn new(rank: usize, heaps: Heaps, patience: Patience) -> Self {
        let (heaps, patience) = (Arc::new(heaps), Arc::new(patience));
        Self { rank, heaps, patience, epoch: 0, all_started: true, failure: None }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.heaps.layout.ranks
    }

    /// How much of each rank's heap one call may use.
    pub fn bank_bytes(&self) -> usize {
        self.heaps.layout.bank_bytes
    }

    /// Runs `body` as the team's next call. It succeeds only if every rank gave the same
    /// `fingerprint`, which should read well after "rank 1 called".
    ///
    /// Any error of `body`'s own breaks the team: peers may still be waiting for its signals, and
    /// would take the next call's for them. One that has sent them all can return `Ok(Err(_))`.
    pub fn call<T>(
        &mut self,
        fingerprint: &str,
        body: impl FnOnce(&Call<'_>) -> Result<T>,
    ) -> Result<T> {
        self.greet(Intent::Run, fingerprint)?;
        let call = Call::new(self, Some(fingerprint));
        let run = || {
            call.check_abandoned()?;
            body(&call).and_then(|value| call.agree().map(|()| value))
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        // Every rank finds a conflict for itself, and a rank alone is always in step.
        let in_step =
            |error: &Error| self.size() == 1 || error.is_recoverable() && call.has_conflict();
        match &outcome {
            Ok(Err(error)) if !in_step(error) => self.give_up(error),
            Ok(_) => self.control(self.rank).status.finish(self.epoch),
            Err(panic) => self.give_up(&Error::from_panic(&**panic)),
        }
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        self.all_started = result.is_ok();
        result
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others fail with
    /// `reason` and the team stays in step. Does not wait for them to arrive.
    pub fn refuse(&mut self, reason: &str) -> Result<()> {
        self.greet(Intent::Refuse, reason)?;
        self.control(self.rank).status.finish(self.epoch);
        Ok(())
    }

    /// Returns once every rank has arrived, with all their earlier writes visible.
    pub fn barrier(&mut self) -> Result<()> {
        self.call("barrier()", |_| Ok(()))
    }

    /// Makes every later call fail, here and on the other ranks, with `error` as the cause (rule 8).
    pub fn give_up(&mut self, error: &Error) {
        if self.failure.is_none() && !self.heaps.is_forked() {
            self.control(self.rank).status.give_up(&error.to_string());
            self.failure = Some(error.clone());
        }
    }

    fn greet(&mut self, intent: Intent, text: &str) -> Result<()> {
        if self.heaps.is_forked() {
            return Err(Error::Forked);
        }
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        if !self.all_started {
            // The last call failed early, and rule 6 still holds.
            Call::new(self, None).agree().inspect_err(|error| self.give_up(error))?;
        }
        self.epoch += 1;
        self.all_started = false;
        for peer in self.peers() {
            let inbox = self.inbox(self.rank, peer);
            if self.epoch.is_multiple_of(RENEWAL_EPOCHS) {
                let now = Stamp { epoch: self.epoch, count: 0 };
                inbox.signals.iter().for_each(|signal| signal.set(now));
            }
            inbox.greeting(self.epoch).send(self.epoch, intent, text);
            self.control(peer).doorbell.ring();
        }
        Ok(())
    }

    /// The other ranks, starting with the next.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    pub(crate) fn control(&self, rank: usize) -> &Control {
        self.heaps.control(rank)
    }

    pub(crate) fn inbox(&self, writer: usize, reader: usize) -> &Inbox {
        &self.control(reader).inboxes[writer]
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.failure.is_none() && !self.heaps.is_forked() {
            self.control(self.rank).status.leave();
        }
    }
}
