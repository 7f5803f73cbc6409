//! What a rank can do within one call: transfer, signal and wait.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::thread::ThreadId;
use std::time::Instant;

use crate::protocol::signal::{Doorbell, Signal, Stamp};
use crate::protocol::wait;
use crate::transport::{Operation, Order, Payload};
use crate::{Awaited, Result, Team};

/// How often a rank that never waits checks its peers. Polling for an interrupt can take as long
/// as another thread's time slice, so a busy rank does it less often than a sleeping one.
pub(super) const CHECK_EVERY_MS: u64 = 200;

/// A call in progress, which the rank's threads may share. Offsets are into this call's bank.
pub struct ActiveCall<'a> {
    pub(super) team: &'a Team,
    /// What the peers' headers must hold, or `None` if it only matters that they arrive.
    pub(super) fingerprint: Option<&'a str>,
    /// A bit for each peer whose header is known to match.
    pub(super) agreed: AtomicU64,
    pub(super) caller: ThreadId,
    pub(super) start: Instant,
    pub(super) next_check_ms: AtomicU64,
}

impl<'a> ActiveCall<'a> {
    pub(crate) fn new(team: &'a Team, fingerprint: Option<&'a str>) -> Self {
        Self {
            team,
            fingerprint,
            agreed: AtomicU64::new(0),
            caller: std::thread::current().id(),
            start: Instant::now(),
            next_check_ms: AtomicU64::new(CHECK_EVERY_MS),
        }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.team.rank()
    }

    /// Whether `rank` is on this host, and so has an [`Self::address`].
    pub fn is_local(&self, rank: usize) -> bool {
        self.team.fabric.route(rank).is_none()
    }

    /// The address of `len_bytes` at `offset_bytes` on `rank`, through which a store is a put and
    /// a load is a get. Valid until the call ends.
    ///
    /// # Panics
    /// If the range is not within the bank, or the rank is on another host.
    pub fn address(&self, rank: usize, offset_bytes: usize, len_bytes: usize) -> *mut u8 {
        assert!(self.is_local(rank), "rank {rank} is on another host");
        self.team.fabric.heaps.bytes(rank, self.in_bank(offset_bytes, len_bytes)).cast()
    }

    /// Writes `data` to `rank`, ahead of later calls to [`Self::signal`].
    ///
    /// # Safety
    /// Signals must order this against every other access to the range (rules 2 and 4).
    pub unsafe fn put(&self, rank: usize, offset_bytes: usize, data: &[u8]) {
        if !self.is_local(rank) {
            return self.write(0, data.to_vec().into(), rank, offset_bytes);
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
        let source = self.in_bank(source.start, source.len());
        let data = Payload::in_heap(&self.team.fabric.heaps, self.team.rank(), source);
        self.write(lane, data, rank, offset_bytes);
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

    /// Raises our signal number `signal` on `rank` to `count`, after this thread's earlier puts.
    /// Counts start at 1 in each call.
    pub fn signal(&self, rank: usize, signal: usize, count: u32) {
        self.signal_from(0, rank, signal, count);
    }

    /// The same for one of several lanes, none of which waits for another's puts to other hosts.
    pub fn signal_from(&self, lane: usize, rank: usize, signal: usize, count: u32) {
        let signal = &self.team.fabric.inbox(self.team.rank(), rank).signals[signal];
        self.team.fabric.publish(rank, Order::Lane(lane), signal.set(self.stamp(count)));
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

    pub(super) fn doorbell(&self) -> &Doorbell {
        &self.team.fabric.heaps.control(self.team.rank()).doorbell
    }

    fn write(&self, lane: usize, data: Payload, rank: usize, offset_bytes: usize) {
        let transport = self.team.fabric.route(rank).expect("the rank is on another host");
        let offset_bytes = self.in_bank(offset_bytes, data.bytes().len()).start;
        transport.submit(rank, Operation::Write { lane, offset_bytes, data });
    }

    fn incoming(&self, awaited: Awaited) -> &Signal {
        &self.team.fabric.inbox(awaited.rank, self.team.rank()).signals[awaited.signal]
    }

    fn in_bank(&self, offset_bytes: usize, len_bytes: usize) -> Range<usize> {
        self.team.fabric.heaps.layout.in_bank(self.team.epoch, offset_bytes, len_bytes)
    }

    pub(super) fn stamp(&self, count: u32) -> Stamp {
        Stamp { epoch: self.team.epoch, count }
    }
}
