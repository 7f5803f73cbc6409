//! What a rank can do within one call: transfer, signal and wait.

use std::sync::atomic::{Ordering, fence};
use std::thread::ThreadId;
use std::time::Duration;

use crate::control::{Greeting, Intent, State};
use crate::signal::{Signal, Stamp};
use crate::{Awaited, Error, Result, Team, wait};

/// A call in progress, which the rank's threads may share. Offsets are into this call's bank.
pub struct Call<'a> {
    team: &'a Team,
    /// What the peers must have said, or `None` if it only matters that they arrive.
    fingerprint: Option<&'a str>,
    caller: ThreadId,
}

impl<'a> Call<'a> {
    pub(crate) fn new(team: &'a Team, fingerprint: Option<&'a str>) -> Self {
        Self { team, fingerprint, caller: std::thread::current().id() }
    }

    /// The address of `len_bytes` at `offset_bytes` on `rank`, through which a store is a put and
    /// a load is a get. Valid until the call ends.
    ///
    /// # Panics
    /// If the range is not within the bank.
    pub fn address(&self, rank: usize, offset_bytes: usize, len_bytes: usize) -> *mut u8 {
        let fits = offset_bytes.saturating_add(len_bytes) <= self.team.bank_bytes();
        assert!(fits, "{len_bytes} bytes at {offset_bytes} are outside the bank");
        self.team.heaps.bank(rank, self.team.epoch).as_ptr().wrapping_add(offset_bytes)
    }

    /// Writes `data` to `rank`.
    ///
    /// # Safety
    /// Signals must order this against every other access to the range (rules 2 and 4).
    pub unsafe fn put(&self, rank: usize, offset_bytes: usize, data: &[u8]) {
        let target = self.address(rank, offset_bytes, data.len());
        // SAFETY: the range is in bounds, and the caller vouches that it is ours for now.
        unsafe { target.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
    }

    /// Fills `data` from `rank`.
    ///
    /// # Safety
    /// Signals must order this against every write to the range (rules 2 and 4).
    pub unsafe fn get(&self, rank: usize, offset_bytes: usize, data: &mut [u8]) {
        let source = self.address(rank, offset_bytes, data.len());
        // SAFETY: the range is in bounds, and the caller vouches that nobody is writing it.
        unsafe { source.copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
    }

    /// Orders this thread's earlier puts before its later ones.
    pub fn fence(&self) {
        fence(Ordering::Release);
    }

    /// Completes this thread's earlier puts.
    pub fn quiet(&self) {
        fence(Ordering::SeqCst);
    }

    /// Raises our signal number `signal` on `rank` to `count`, after this thread's earlier puts.
    /// Counts start at 1 in each call.
    pub fn signal(&self, rank: usize, signal: usize, count: u32) {
        self.team.inbox(self.team.rank(), rank).signals[signal].set(self.stamp(count));
        self.team.control(rank).doorbell.ring();
    }

    /// Whether the signal has reached its count.
    pub fn test(&self, awaited: Awaited) -> bool {
        self.incoming(awaited).reached(self.stamp(awaited.count))
    }

    /// Waits for one signal.
    pub fn wait(&self, awaited: Awaited) -> Result<()> {
        self.wait_until(|| self.test(awaited), || Some(awaited))
    }

    /// Waits for a condition on signals, or on memory whose writers then call [`Self::wake`].
    /// `blame` names the signal that holds things up. The deadline applies only while it does.
    pub fn wait_until(
        &self,
        ready: impl Fn() -> bool,
        blame: impl Fn() -> Option<Awaited>,
    ) -> Result<()> {
        self.wait_or_blame(ready, || {
            let awaited = blame()?;
            let seen = self.incoming(awaited).read(self.team.epoch);
            let name = format!("signal {}", awaited.signal);
            Some((awaited.rank, wait::describe(&name, self.stamp(awaited.count), seen)))
        })
    }

    /// Wakes this rank's waiting threads.
    pub fn wake(&self) {
        self.team.control(self.team.rank()).doorbell.ring();
    }

    /// Waits until every rank has started this call, and checks that it is the same call. Every
    /// call ends with this, so only one that writes to its inputs needs it sooner.
    pub fn agree(&self) -> Result<()> {
        self.wait_or_blame(|| self.latecomer().is_none(), || None)?;
        self.check_greetings()
    }

    fn wait_or_blame(
        &self,
        ready: impl Fn() -> bool,
        blame: impl Fn() -> Option<(usize, String)>,
    ) -> Result<()> {
        let patience = &self.team.patience;
        let watch = |waited: Duration| {
            // Look for deaths first: a greeting sent just before one is the better explanation.
            let peers = self.check_peers();
            self.check_greetings().and(peers)?;
            if std::thread::current().id() == self.caller && (patience.interrupted)() {
                return Err(Error::Interrupted);
            }
            let overdue = waited >= patience.timeout;
            match overdue.then(|| self.blame_latecomer().or_else(&blame)).flatten() {
                Some((rank, what)) => Err(Error::Timeout { after: patience.timeout, rank, what }),
                None => Ok(()),
            }
        };
        wait::until(&self.team.control(self.team.rank()).doorbell, ready, watch, patience.timeout)
    }

    /// Fails if a peer that has arrived is making another call (rule 5).
    fn check_greetings(&self) -> Result<()> {
        let Some(mine) = self.fingerprint else { return Ok(()) };
        self.team.peers().try_for_each(|rank| {
            let greeting = self.greeting(rank);
            match greeting.arrived(self.team.epoch) {
                Some(Intent::Refuse) => Err(Error::Refused { rank, reason: greeting.note.read() }),
                Some(Intent::Run) if !greeting.note.equals(mine) => Err(Error::disagreement([
                    (self.team.rank(), format!("called {mine}")),
                    (rank, format!("called {}", greeting.note.read())),
                ])),
                _ => Ok(()),
            }
        })
    }

    /// Fails if a peer will never finish this call.
    fn check_peers(&self) -> Result<()> {
        self.team.peers().try_for_each(|rank| {
            // In this order, so that a rank which finishes and exits is not taken for dead.
            let alive = self.team.heaps.is_alive(rank);
            let status = &self.team.control(rank).status;
            match status.state() {
                _ if status.has_finished(self.team.epoch) => Ok(()),
                State::Member if alive => Ok(()),
                State::Member => Err(Error::Died { rank }),
                State::Left => Err(Error::Left { rank }),
                State::GaveUp(reason) => Err(Error::GaveUp { rank, reason }),
            }
        })
    }

    fn latecomer(&self) -> Option<usize> {
        self.team.peers().find(|&rank| self.greeting(rank).arrived(self.team.epoch).is_none())
    }

    fn blame_latecomer(&self) -> Option<(usize, String)> {
        let rank = self.latecomer()?;
        let seen = self.greeting(rank).signal.read(self.team.epoch);
        let what = wait::describe("first signal", self.stamp(0), seen);
        Some((rank, format!("to start the call {what}")))
    }

    fn greeting(&self, from: usize) -> &Greeting {
        self.team.inbox(from, self.team.rank()).greeting(self.team.epoch)
    }

    fn incoming(&self, awaited: Awaited) -> &Signal {
        &self.team.inbox(awaited.rank, self.team.rank()).signals[awaited.signal]
    }

    fn stamp(&self, count: u32) -> Stamp {
        Stamp { epoch: self.team.epoch, count }
    }
}
