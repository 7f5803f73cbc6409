//! What a call checks while it runs: peers' headers, failures and the deadline (rules 5, 7 and 8).

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::call::{ActiveCall, CHECK_EVERY_MS};
use crate::protocol::control::{CallHeader, Intent};
use crate::protocol::wait;
use crate::transport::{Reply, Transport};
use crate::{Error, Result};

/// How long a mismatched call waits for late ranks, so that its error can say what they passed too.
const LATE_HEADERS: Duration = Duration::from_millis(200);

impl ActiveCall<'_> {
    /// Waits until every rank has started this call, and checks that it is the same call. Every
    /// call ends with this, so only one that writes to its inputs needs it sooner.
    pub fn agree(&self) -> Result<()> {
        self.wait_or_blame(|| self.late_rank().is_none(), || None)?;
        self.check_headers()
    }

    /// Waits for other hosts to confirm a status update, and so all that was sent before it
    /// (rule 10). A peer that has finished the call needs nothing more, and may have exited.
    pub(crate) fn await_delivery(&self, replies: &[(usize, Reply)]) -> Result<()> {
        let (fabric, needed_epoch) = (&self.team.fabric, self.needed_epoch());
        // After a failed call, a peer that stays may have finished without our data, which must not
        // land in its later calls.
        let stays = |rank| fabric.peer_failure(rank).is_none();
        let is_pending = |&&(rank, ref reply): &&(usize, Reply)| {
            reply.get().is_none()
                && (!fabric.status(rank).has_finished(needed_epoch)
                    || self.fingerprint.is_none() && stays(rank))
        };
        let slowest = || replies.iter().find(is_pending).map(|pending| pending.0);
        let what = || format!("to confirm the transfers of epoch {}", self.team.epoch);
        self.wait_or_blame(|| slowest().is_none(), || Some((slowest()?, what())))
    }

    /// Fails if there is no point in going on. Cheap enough to call after every piece of work.
    pub fn check_peers(&self) -> Result<()> {
        let now_ms = self.start.elapsed().as_millis() as u64;
        if now_ms < self.next_check_ms.load(Ordering::Relaxed) || !self.is_caller() {
            return Ok(());
        }
        self.next_check_ms.store(now_ms + CHECK_EVERY_MS, Ordering::Relaxed);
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
        let _waiting = self.team.fabric.transport.as_ref().map(Transport::waiting);
        let (after, own_time) = (self.team.timeout, Cell::new(Duration::ZERO));
        let watch = |waited: Duration| {
            self.check_everything()?;
            match self.blame_late_rank().or_else(&blame) {
                Some((rank, what)) if waited - own_time.get() >= after => {
                    return Err(Error::Timeout { after, rank, what });
                }
                Some(_) => {}
                // Time spent on this rank's own threads is no peer's fault.
                None => own_time.set(waited),
            }
            Ok(())
        };
        wait::until(self.doorbell(), || ready() || self.has_conflict(), watch, after)?;
        self.check_headers()
    }

    /// Fails a call that a peer has abandoned already, even if it left us all that we need.
    pub(crate) fn check_abandoned(&self) -> Result<()> {
        let abandoned =
            self.team.fabric.peers().any(|rank| self.team.fabric.status(rank).has_given_up());
        if abandoned { self.check_everything() } else { Ok(()) }
    }

    fn check_everything(&self) -> Result<()> {
        if self.is_caller() {
            self.team.check_interrupt()?;
        }
        // Look for deaths first: a header sent just before one is the better explanation.
        let failure =
            Error::root_cause(self.team.fabric.peers().filter_map(|rank| self.peer_failure(rank)));
        self.check_headers().and(failure.map_or(Ok(()), Err))
    }

    /// Whether a peer that has arrived is making another call (rule 5).
    pub(crate) fn has_conflict(&self) -> bool {
        let Some(mine) = self.fingerprint else { return false };
        let agreed = self.agreed.load(Ordering::Relaxed);
        self.team.fabric.peers().filter(|rank| agreed >> rank & 1 == 0).any(|rank| {
            let header = self.header(rank);
            let Some(intent) = header.arrived(self.team.epoch) else { return false };
            let agrees = intent == Intent::Run && header.text.equals(mine);
            self.agreed.fetch_or(u64::from(agrees) << rank, Ordering::Relaxed);
            !agrees
        })
    }

    fn check_headers(&self) -> Result<()> {
        let Some(mine) = self.fingerprint.filter(|_| self.has_conflict()) else { return Ok(()) };
        let (start, all_here) = (Instant::now(), || self.late_rank().is_none());
        while let Some(left) = LATE_HEADERS.checked_sub(start.elapsed()).filter(|_| !all_here()) {
            self.doorbell().sleep_unless(all_here, left);
        }
        let text_of = |rank: usize| {
            let header = self.header(rank);
            match header.arrived(self.team.epoch) {
                _ if rank == self.team.rank() => Some(Ok(mine.into())),
                Some(Intent::Run) if header.text.equals(mine) => Some(Ok(mine.into())),
                Some(Intent::Run) => Some(Ok(header.text.read())),
                Some(Intent::Refuse) => Some(Err(header.text.read())),
                None => None,
            }
        };
        let texts: Vec<_> = (0..self.team.size()).filter_map(|r| Some((r, text_of(r)?))).collect();
        Err(Error::conflict(&texts).unwrap_or(Error::Local("a peer's header changed".into())))
    }

    /// Why `rank` will never do its part, if it will not (rule 8).
    fn peer_failure(&self, rank: usize) -> Option<Error> {
        // In this order, so that a rank which finishes and exits is not taken for dead.
        let failure = self.team.fabric.peer_failure(rank);
        failure.filter(|_| !self.team.fabric.status(rank).has_finished(self.needed_epoch()))
    }

    /// Without a fingerprint, this rank is on its way into the next call.
    fn needed_epoch(&self) -> u64 {
        self.team.epoch + u64::from(self.fingerprint.is_none())
    }

    fn is_caller(&self) -> bool {
        std::thread::current().id() == self.caller
    }

    fn late_rank(&self) -> Option<usize> {
        let is_late = |&rank: &usize| self.header(rank).arrived(self.team.epoch).is_none();
        self.team.fabric.peers().find(is_late)
    }

    fn blame_late_rank(&self) -> Option<(usize, String)> {
        let rank = self.late_rank()?;
        let seen = self.header(rank).signal.read(self.team.epoch);
        let what = wait::describe("first signal", self.stamp(0), seen);
        Some((rank, format!("to start the call {what}")))
    }

    fn header(&self, from: usize) -> &CallHeader {
        self.team.fabric.inbox(from, self.team.rank()).header(self.team.epoch)
    }
}
