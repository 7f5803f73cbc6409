//! What a rank can do within one call: transfer, signal and wait.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use crate::control::{Greeting, Intent, State};
use crate::network::{Action, Reply, Stream};
use crate::signal::{Doorbell, Signal, Stamp};
use crate::{Awaited, Error, Result, Team, wait};

/// How often a rank that never waits looks at its peers. Polling for an interrupt can take as long
/// as another thread's time slice, so it is rarer than a sleeper's watch.
const LOOK_EVERY_MS: u64 = 200;

/// How long a doomed call waits for late ranks, so that its error can say what they passed too.
const LATE_GREETINGS: Duration = Duration::from_millis(200);

/// A call in progress, which the rank's threads may share. Offsets are into this call's bank.
pub struct Call<'a> {
    team: &'a Team,
    /// What the peers must have said, or `None` if it only matters that they arrive.
    fingerprint: Option<&'a str>,
    /// A bit for each peer that is known to have said it.
    agreed: AtomicU64,
    caller: ThreadId,
    start: Instant,
    next_look_ms: AtomicU64,
}

impl<'a> Call<'a> {
    pub(crate) fn new(team: &'a Team, fingerprint: Option<&'a str>) -> Self {
        Self {
            team,
            fingerprint,
            agreed: AtomicU64::new(0),
            caller: std::thread::current().id(),
            start: Instant::now(),
            next_look_ms: AtomicU64::new(LOOK_EVERY_MS),
        }
    }

    /// Whether `rank` is on this host, and so has an [`Self::address`].
    pub fn is_near(&self, rank: usize) -> bool {
        self.team.fabric.to(rank).is_none()
    }

    /// The address of `len_bytes` at `offset_bytes` on `rank`, through which a store is a put and
    /// a load is a get. Valid until the call ends.
    ///
    /// # Panics
    /// If the range is not within the bank, or the rank is on another host.
    pub fn address(&self, rank: usize, offset_bytes: usize, len_bytes: usize) -> *mut u8 {
        assert!(self.is_near(rank), "rank {rank} is on another host");
        self.team.fabric.heaps.bytes(rank, self.in_bank(offset_bytes, len_bytes)).cast()
    }

    /// Writes `data` to `rank`, ahead of later calls to [`Self::signal`].
    ///
    /// # Safety
    /// Signals must order this against every other access to the range (rules 2 and 4).
    pub unsafe fn put(&self, rank: usize, offset_bytes: usize, data: &[u8]) {
        if let Some(beyond) = self.team.fabric.to(rank) {
            let start_bytes = self.in_bank(offset_bytes, data.len()).start;
            return beyond.submit(rank, Stream::Lane(0), start_bytes, Action::Put(data.into()));
        }
        let target = self.address(rank, offset_bytes, data.len());
        // SAFETY: the range is in bounds, and the caller vouches that it is ours for now.
        unsafe { target.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
    }

    /// Starts to copy `source`, of our own bank, to `rank` on another host. It lands ahead of the
    /// later signals of `lane` to any rank there.
    ///
    /// # Safety
    /// Those signals, or the call's end, must order it against every other access to the target and
    /// every write to the source (rules 2, 4 and 10).
    pub unsafe fn send(&self, lane: usize, source: Range<usize>, rank: usize, offset_bytes: usize) {
        let beyond = self.team.fabric.to(rank).expect("the rank is on another host");
        let start_bytes = self.in_bank(offset_bytes, source.len()).start;
        let action = Action::Send(self.in_bank(source.start, source.len()));
        beyond.submit(rank, Stream::Lane(lane), start_bytes, action);
    }

    /// Fills `data` from `rank` on this host.
    ///
    /// # Safety
    /// Signals must order this against every write to the range (rules 2 and 4).
    pub unsafe fn get(&self, rank: usize, offset_bytes: usize, data: &mut [u8]) {
        let source = self.address(rank, offset_bytes, data.len());
        // SAFETY: the range is in bounds, and the caller vouches that nobody is writing it.
        unsafe { source.copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
    }

    /// Orders this thread's earlier puts on this host before its later ones.
    pub fn fence(&self) {
        fence(Ordering::Release);
    }

    /// Completes this thread's earlier puts on this host.
    pub fn quiet(&self) {
        fence(Ordering::SeqCst);
    }

    /// Raises our signal number `signal` on `rank` to `count`, after this thread's earlier puts.
    /// Counts start at 1 in each call.
    pub fn signal(&self, rank: usize, signal: usize, count: u32) {
        self.signal_from(0, rank, signal, count);
    }

    /// The same for one of several lanes, none of which waits for another's puts to other hosts.
    pub fn signal_from(&self, lane: usize, rank: usize, signal: usize, count: u32) {
        let signal = &self.team.fabric.inbox(self.team.rank(), rank).signals[signal];
        self.team.fabric.publish(rank, Stream::Lane(lane), signal.set(self.stamp(count)));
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
        self.doorbell().ring();
    }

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
    pub fn look_around(&self) -> Result<()> {
        let now_ms = self.start.elapsed().as_millis() as u64;
        if now_ms < self.next_look_ms.load(Ordering::Relaxed) || !self.is_caller() {
            return Ok(());
        }
        self.next_look_ms.store(now_ms + LOOK_EVERY_MS, Ordering::Relaxed);
        self.check_everything()
    }

    fn wait_or_blame(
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

    fn doorbell(&self) -> &Doorbell {
        &self.team.fabric.heaps.control(self.team.rank()).doorbell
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

    fn incoming(&self, awaited: Awaited) -> &Signal {
        &self.team.fabric.inbox(awaited.rank, self.team.rank()).signals[awaited.signal]
    }

    fn in_bank(&self, offset_bytes: usize, len_bytes: usize) -> Range<usize> {
        self.team.fabric.heaps.layout.in_bank(self.team.epoch, offset_bytes, len_bytes)
    }

    fn stamp(&self, count: u32) -> Stamp {
        Stamp { epoch: self.team.epoch, count }
    }
}
