//! Epoch-tagged signals, and the doorbell that their readers sleep on.

use std::time::Duration;

use super::sync::{AtomicU32, AtomicU64, Futex, Ordering, fence};

/// Writers renew all their signals this often, so that none grows stale enough to look new.
pub const RENEWAL_EPOCHS: u64 = 1 << 10;

/// Tags wrap at this epoch, so that every run exercises what would otherwise take 2^32 calls.
pub const FIRST_WRAP_EPOCH: u32 = 500;

/// A position in a team's history: the `count`th event of the call numbered `epoch`.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub epoch: u64,
    pub count: u32,
}

impl Stamp {
    fn encode(self) -> u64 {
        let tag = (self.epoch as u32).wrapping_sub(FIRST_WRAP_EPOCH);
        u64::from(tag) << 32 | u64::from(self.count)
    }
}

/// What a writer has just stored, so that the transport can repeat it on another host.
pub struct Change<'a> {
    pub text: &'a [AtomicU64],
    /// The word whose release store publishes the text.
    pub flag: &'a AtomicU64,
}

impl<'a> Change<'a> {
    pub fn publish(text: &'a [AtomicU64], flag: &'a AtomicU64, value: u64) -> Self {
        flag.store(value, Ordering::Release);
        Self { text, flag }
    }
}

/// A word that only moves forward, and has one writer (rule 3).
#[repr(transparent)]
#[cfg_attr(test, derive(Default))]
pub struct Signal(AtomicU64);

impl Signal {
    /// Publishes everything that this thread wrote before (rule 2).
    pub fn set(&self, stamp: Stamp) -> Change<'_> {
        Change::publish(&[], &self.0, stamp.encode())
    }

    pub fn word(&self) -> &AtomicU64 {
        &self.0
    }

    pub fn reached(&self, stamp: Stamp) -> bool {
        self.lead_over(stamp) >= 0
    }

    /// The current value, given an epoch that is known to be near it.
    pub fn read(&self, near_epoch: u64) -> Stamp {
        let lead = self.lead_over(Stamp { epoch: near_epoch, count: 0 });
        Stamp { epoch: near_epoch.wrapping_add_signed(lead >> 32), count: lead as u32 }
    }

    fn lead_over(&self, stamp: Stamp) -> i64 {
        self.0.load(Ordering::Acquire).wrapping_sub(stamp.encode()) as i64
    }
}

/// Wakes a rank's sleeping threads. Ringing costs no system call while none sleeps (rule 7).
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Doorbell {
    rings: Futex,
    sleepers: AtomicU32,
}

impl Doorbell {
    /// Call after changing anything that a sleeper may be waiting for.
    pub fn ring(&self) {
        // Pairs with the fence in `sleep_unless`: either we see the sleeper, or it sees the change.
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            self.rings.word.fetch_add(1, Ordering::Release);
            self.rings.wake_all();
        }
    }

    /// Sleeps until a ring or for `at_most`, unless `ready` holds.
    pub fn sleep_unless(&self, ready: impl FnOnce() -> bool, at_most: Duration) {
        let rings = self.rings.word.load(Ordering::Acquire);
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !ready() {
            self.rings.wait(rings, at_most);
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
    }
}
