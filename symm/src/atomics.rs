//! Atomics and waits on the integers of a [`Segment`]. They are no calls of the team: one rank
//! makes them alone, from any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use crate::control::State;
use crate::heap::Heaps;
use crate::{Error, Result, Segment, wait};

/// An integer in each rank's part of a segment.
#[derive(Clone, Copy, Debug)]
pub struct Word {
    /// Where it is, which must be a multiple of its size.
    pub offset_bytes: usize,
    /// Whether it has 64 bits, and not 32. Values wrap to fit.
    pub wide: bool,
}

/// A change to a word.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    /// Adds to it, wrapping around.
    Add(i64),
    /// Raises it to at least this.
    Max(i64),
    /// Replaces it.
    Swap(i64),
    /// Replaces it by the second value if it is the first.
    CompareSwap(i64, i64),
}

enum Atomic<'a> {
    Narrow(&'a AtomicI32),
    Wide(&'a AtomicI64),
}

impl Segment {
    /// Changes `rank`'s word after this thread's earlier puts, and returns what it held.
    pub fn update(&self, rank: usize, word: Word, update: Update) -> Result<i64> {
        macro_rules! apply {
            ($atomic:expr) => {
                match update {
                    Update::Add(value) => $atomic.fetch_add(value as _, SeqCst),
                    Update::Max(value) => $atomic.fetch_max(value as _, SeqCst),
                    Update::Swap(value) => $atomic.swap(value as _, SeqCst),
                    Update::CompareSwap(old, new) => $atomic
                        .compare_exchange(old as _, new as _, SeqCst, SeqCst)
                        .unwrap_or_else(|seen| seen),
                }
            };
        }
        let heaps = self.team()?;
        let old = match self.atomic(rank, word)? {
            Atomic::Narrow(atomic) => apply!(atomic).into(),
            Atomic::Wide(atomic) => apply!(atomic),
        };
        heaps.control(rank).doorbell.ring();
        Ok(old)
    }

    /// Fails if the team is gone. Otherwise wakes `rank`, which may be waiting for a put.
    pub fn wake(&self, rank: usize) -> Result<()> {
        self.address(rank, 0, 0)?;
        self.team().map(|heaps| heaps.control(rank).doorbell.ring())
    }

    /// Waits until this rank's word is `wanted`, which should read well after "to be" as `what`.
    pub fn wait_until(&self, word: Word, wanted: impl Fn(i64) -> bool, what: &str) -> Result<()> {
        let (heaps, atomic) = (self.team()?, self.atomic(self.rank, word)?);
        let load = || match atomic {
            Atomic::Narrow(atomic) => atomic.load(SeqCst).into(),
            Atomic::Wide(atomic) => atomic.load(SeqCst),
        };
        let after = self.patience.timeout;
        let watch = |waited: Duration| {
            if (self.patience.interrupted)() {
                return Err(Error::Interrupted);
            }
            self.check_peers(&heaps)?;
            match waited < after {
                true => Ok(()),
                false => Err(Error::Local(format!(
                    "timed out after {after:?} waiting for the signal to be {what}: it is {}",
                    load()
                ))),
            }
        };
        wait::until(&heaps.control(self.rank).doorbell, || wanted(load()), watch, after)
    }

    /// Any peer may be the one to write, so those that left in good order count only if all did.
    fn check_peers(&self, heaps: &Heaps) -> Result<()> {
        let peers = || (0..heaps.layout.ranks).filter(|&rank| rank != self.rank);
        let fate = |rank| {
            // In this order, so that a rank which leaves and exits is not taken for dead.
            let alive = heaps.is_alive(rank);
            match heaps.control(rank).status.state() {
                State::Member => (!alive).then_some(Error::Died { rank }),
                State::GaveUp(reason) => Some(Error::GaveUp { rank, reason }),
                State::Left => None,
            }
        };
        let all_left =
            peers().all(|rank| matches!(heaps.control(rank).status.state(), State::Left));
        let left = peers().next().filter(|_| all_left).map(|rank| Error::Left { rank });
        Error::root_cause(peers().filter_map(fate)).or(left).map_or(Ok(()), Err)
    }

    fn team(&self) -> Result<Arc<Heaps>> {
        match self.heaps.upgrade() {
            None => Err(Error::Local("the tensor's group has been destroyed".into())),
            Some(heaps) if heaps.is_forked() => Err(Error::Forked),
            Some(heaps) => Ok(heaps),
        }
    }

    fn atomic(&self, rank: usize, Word { offset_bytes, wide }: Word) -> Result<Atomic<'_>> {
        let size_bytes = if wide { 8 } else { 4 };
        let address = self.address(rank, offset_bytes, size_bytes)?;
        assert!(offset_bytes.is_multiple_of(size_bytes), "the word is not aligned");
        // SAFETY: the word is aligned, and within a mapping that lives as long as `self`.
        Ok(unsafe {
            match wide {
                true => Atomic::Wide(AtomicI64::from_ptr(address.cast())),
                false => Atomic::Narrow(AtomicI32::from_ptr(address.cast())),
            }
        })
    }
}
