//! A connected team, and the sequence of its calls.

mod call;
pub(crate) mod fabric;
mod gather;
mod hosts;
pub(crate) mod loan;
mod watch;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

pub use call::ActiveCall;
pub use hosts::Hosts;

use crate::protocol::control::{Intent, Status};
use crate::protocol::signal::{RENEWAL_EPOCHS, Stamp};
use crate::team::fabric::Fabric;
use crate::transport::{Order, Reply, Transport};
use crate::{Error, Result, WaitPolicy};

/// One rank's membership of a team. All ranks make the same calls in the same order.
pub struct Team {
    /// The longest wait for a peer in a call. It starts as the [`WaitPolicy`]'s.
    pub timeout: Duration,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) policy: Arc<WaitPolicy>,
    /// The number of the latest call, from 1.
    pub(crate) epoch: u64,
    /// Whether every peer is known to have started the latest call.
    all_started: bool,
    failure: Option<Error>,
}

impl Team {
    pub(crate) fn new(fabric: Fabric, policy: WaitPolicy) -> Self {
        let (fabric, policy) = (Arc::new(fabric), Arc::new(policy));
        Self { timeout: policy.timeout, fabric, policy, epoch: 0, all_started: true, failure: None }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.fabric.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.fabric.heaps.layout.ranks
    }

    /// Where they are.
    pub fn hosts(&self) -> Hosts {
        self.fabric.hosts
    }

    /// The rate that the devices of the slowest link between hosts claim. It is the same on every
    /// rank, and infinite on one host.
    pub fn link_bytes_per_s(&self) -> f64 {
        self.fabric.link_bytes_per_s
    }

    /// Whether ranks that share a host can [lend](ActiveCall::lend) each other their own memory. It
    /// is the same on every rank.
    pub fn makes_loans(&self) -> bool {
        self.fabric.lenders.is_some()
    }

    /// How much of each rank's heap one call may use.
    pub fn bank_bytes(&self) -> usize {
        self.fabric.heaps.layout.bank_bytes
    }

    /// Fails if the user has interrupted this thread.
    pub fn check_interrupt(&self) -> Result<()> {
        if (self.policy.interrupted)() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Runs `body` as the team's next call. It succeeds only if every rank gave the same
    /// `fingerprint`, which should read well after "rank 1 called".
    ///
    /// Any error of `body`'s own breaks the team: peers may still be waiting for its signals, and
    /// would take the next call's for them. One that has sent them all can return `Ok(Err(_))`.
    pub fn call<T>(
        &mut self,
        fingerprint: &str,
        body: impl FnOnce(&ActiveCall<'_>) -> Result<T>,
    ) -> Result<T> {
        self.start_call(Intent::Run, fingerprint)?;
        let call = ActiveCall::new(self, Some(fingerprint));
        let run = || {
            call.check_abandoned()?;
            let busy = self.fabric.transport.as_ref().map(Transport::busy);
            let value = body(&call)?;
            drop(busy);
            call.agree()?;
            call.await_delivery(&self.finish()).map(|()| value)
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        // Every rank finds a conflict for itself, and a rank alone is always in step.
        let in_step =
            |error: &Error| self.size() == 1 || error.is_recoverable() && call.has_conflict();
        match &outcome {
            Ok(Err(error)) if !in_step(error) => self.give_up(error),
            Ok(Err(_)) => _ = self.finish(),
            Ok(Ok(_)) => {}
            Err(panic) => self.give_up(&Error::from_panic(&**panic)),
        }
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        self.all_started = result.is_ok();
        result
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others fail with
    /// `reason` and the team stays in step. Does not wait for them to arrive.
    pub fn refuse(&mut self, reason: &str) -> Result<()> {
        self.start_call(Intent::Refuse, reason)?;
        self.finish();
        Ok(())
    }

    /// Returns once every rank has arrived, with all their earlier writes visible.
    pub fn barrier(&mut self) -> Result<()> {
        // Users' puts to other hosts must land before the header, as a failed call's must.
        self.all_started &= self.fabric.transport.is_none();
        self.call("barrier()", |_| Ok(()))
    }

    /// Makes every later call fail, here and on the other ranks, with `error` as the cause (rule 8).
    pub fn give_up(&mut self, error: &Error) {
        if self.failure.is_none() && !self.fabric.heaps.is_forked() {
            self.fabric.give_up(error);
            self.failure = Some(error.clone());
        }
    }

    fn start_call(&mut self, intent: Intent, text: &str) -> Result<()> {
        if self.fabric.heaps.is_forked() {
            return Err(Error::Forked);
        }
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        if !self.all_started {
            // The last call failed early, and rules 6 and 10 still hold.
            let call = ActiveCall::new(self, None);
            let outcome = call.agree().and_then(|()| call.await_delivery(&self.finish()));
            outcome.inspect_err(|error| self.give_up(error))?;
        }
        self.epoch += 1;
        self.all_started = false;
        for peer in self.fabric.peers() {
            let inbox = self.fabric.inbox(self.rank(), peer);
            if self.epoch.is_multiple_of(RENEWAL_EPOCHS) {
                let now = Stamp { epoch: self.epoch, count: 0 };
                for signal in &inbox.signals {
                    self.fabric.publish(peer, Order::Urgent, signal.set(now));
                }
            }
            let header = inbox.header(self.epoch).send(self.epoch, intent, text);
            self.fabric.publish(peer, Order::Urgent, header);
        }
        Ok(())
    }

    fn finish(&self) -> Vec<(usize, Reply)> {
        self.fabric.publish_status(Order::Last, |status| status.finish(self.epoch))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.failure.is_none() && !self.fabric.heaps.is_forked() {
            self.fabric.publish_status(Order::Last, Status::leave);
        }
    }
}
