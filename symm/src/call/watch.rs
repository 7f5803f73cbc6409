//! A call's watch on its peers: their greetings, their fates and the deadline (rules 5, 7 and 8).

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{ActiveCall, LOOK_EVERY_MS};
use crate::control::{Greeting, Intent, State};
use crate::network::Reply;
use crate::{Error, Result, wait};

/// How long a doomed call waits for late ranks, so that its error can say what they passed too.
const LATE_GREETINGS: Duration = Duration::from_millis(200);

impl ActiveCall<'_> {
    /// Waits until every rank has started this call, and checks that it is the same call. Every
    /// call ends with this, so only one that writes to its inputs needs it sooner.
    pub fn agree(&self) -> Result<()> {
        self.wait_or_blame(|| self.latecomer().is_none(), || None)?;
        self.check_greetings()
    }

    /// Waits for the replies to a declaration that followed all that was sent to other hosts
    /// (rule 10). A peer that has finished has had it all, and may be gone.
    pub(crate) fn settle(&self, replies: &[(usize, Reply)]) -> Result<()> {
        let is_owed = |(rank, reply): &&(usize, Reply)| {
            reply.get().is_none()
                && !self.team.fabric.status(*rank).has_finished(self.needed_epoch())
        };
        let creditor = || replies.iter().find(is_owed).map(|owed| owed.0);
        let what = || format!("to confirm the transfers of epoch {}", self.team.epoch);
        self.wait_or_blame(|| creditor().is_none(), || Some((creditor()?, what())))
    }

    /// Fails if there is no point in going on. Cheap enough to call after every piece of work.
    pub fn check_peers(&self) -> Result<()> {
        let now_ms = self.start.elapsed().as_millis() as u64;
        if now_ms < self.next_look_ms.load(Ordering::Relaxed) || !self.is_caller() {
            return Ok(());
        }
        self.next_look_ms.store(now_ms + LOOK_EVERY_MS, Ordering::Relaxed);
        self.check_everything()
    }

    pub(super) fn wait_or_blame(
        &self,
        ready: impl Fn() -> bool,
        blame: impl Fn() -> Option<(usize, String)>,
    ) -> Result<()> {
        if wait::spin(&ready) {
            return Ok(());
        }
        let (after, excused) = (self.team.patience.timeout, Cell::new(Duration::ZERO));
        let watch = |waited: Duration| {
            self.check_everything()?;
            match self.blame_latecomer().or_else(&blame) {
                Some((rank, what)) if waited - excused.get() >= after => {
                    return Err(Error::Timeout { after, rank, what });
                }
                Some(_) => {}
                // Time spent on this rank's own threads is no peer's fault.
                None => excused.set(waited),
            }
            Ok(())
        };
        wait::until(self.doorbell(), || ready() || self.has_conflict(), watch, after)?;
        self.check_greetings()
    }

    /// Fails a call that a peer has abandoned already, even if it left us all that we need.
    pub(crate) fn check_abandoned(&self) -> Result<()> {
        let abandoned =
            self.team.fabric.peers().any(|rank| self.team.fabric.status(rank).has_given_up());
        if abandoned { self.check_everything() } else { Ok(()) }
    }

    fn check_everything(&self) -> Result<()> {
        if self.is_caller() && (self.team.patience.interrupted)() {
            return Err(Error::Interrupted);
        }
        // Look for deaths first: a greeting sent just before one is the better explanation.
        let fate = Error::root_cause(self.team.fabric.peers().filter_map(|rank| self.fate(rank)));
        self.check_greetings().and(fate.map_or(Ok(()), Err))
    }

    /// Whether a peer that has arrived is making another call (rule 5).
    pub(crate) fn has_conflict(&self) -> bool {
        let Some(mine) = self.fingerprint else { return false };
        let agreed = self.agreed.load(Ordering::Relaxed);
        self.team.fabric.peers().filter(|rank| agreed >> rank & 1 == 0).any(|rank| {
            let greeting = self.greeting(rank);
            let Some(intent) = greeting.arrived(self.team.epoch) else { return false };
            let agrees = intent == Intent::Run && greeting.note.equals(mine);
            self.agreed.fetch_or(u64::from(agrees) << rank, Ordering::Relaxed);
            !agrees
        })
    }

    fn check_greetings(&self) -> Result<()> {
        let Some(mine) = self.fingerprint.filter(|_| self.has_conflict()) else { return Ok(()) };
        let (start, all_here) = (Instant::now(), || self.latecomer().is_none());
        while let Some(left) = LATE_GREETINGS.checked_sub(start.elapsed()).filter(|_| !all_here()) {
            self.doorbell().sleep_unless(all_here, left);
        }
        let said = |rank: usize| {
            let greeting = self.greeting(rank);
            match greeting.arrived(self.team.epoch) {
                _ if rank == self.team.rank() => Some(Ok(mine.into())),
                Some(Intent::Run) if greeting.note.equals(mine) => Some(Ok(mine.into())),
                Some(Intent::Run) => Some(Ok(greeting.note.read())),
                Some(Intent::Refuse) => Some(Err(greeting.note.read())),
                None => None,
            }
        };
        let notes: Vec<_> = (0..self.team.size()).filter_map(|r| Some((r, said(r)?))).collect();
        Err(Error::conflict(&notes).unwrap_or(Error::Local("a peer's greeting changed".into())))
    }

    /// Why `rank` will never do its part, if it will not (rule 8).
    fn fate(&self, rank: usize) -> Option<Error> {
        // In this order, so that a rank which finishes and exits is not taken for dead.
        let absence = self.team.fabric.absence(rank);
        let status = self.team.fabric.status(rank);
        match status.state() {
            _ if status.has_finished(self.needed_epoch()) => None,
            State::Member => absence,
            State::Left => Some(Error::Left { rank }),
            State::GaveUp(reason) => Some(Error::GaveUp { rank, reason }),
        }
    }

    /// Without a fingerprint, this rank is on its way into the next call.
    fn needed_epoch(&self) -> u64 {
        self.team.epoch + u64::from(self.fingerprint.is_none())
    }

    fn is_caller(&self) -> bool {
        std::thread::current().id() == self.caller
    }

    fn latecomer(&self) -> Option<usize> {
        self.team
            .fabric
            .peers()
            .find(|&rank| self.greeting(rank).arrived(self.team.epoch).is_none())
    }

    fn blame_latecomer(&self) -> Option<(usize, String)> {
        let rank = self.latecomer()?;
        let seen = self.greeting(rank).signal.read(self.team.epoch);
        let what = wait::describe("first signal", self.stamp(0), seen);
        Some((rank, format!("to start the call {what}")))
    }

    fn greeting(&self, from: usize) -> &Greeting {
        self.team.fabric.inbox(from, self.team.rank()).greeting(self.team.epoch)
    }
}
