//! Keeps a slow link from waking the progress thread for every packet.
//!
//! A wake-up takes the core from a matmul for tens of microseconds. So while the rank's threads are
//! all busy in a call, the thread pauses after it has received, and the kernel collects what comes
//! meanwhile. A thread that starts to wait ends the pause.

use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::message::FRAGMENT_BYTES;

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

/// What the rank's threads and the progress thread tell each other.
#[derive(Default)]
pub struct Activity {
    /// 1 during a call, less the threads that wait in it.
    busy: AtomicIsize,
    is_paused: AtomicBool,
}

impl Activity {
    /// Says whether the progress thread has to be woken from a pause.
    pub fn add_busy(&self, change: isize) -> bool {
        // With the opposite order in `Moderator::pause`, one side sees the other's store.
        self.busy.fetch_add(change, SeqCst) + change <= 0 && self.is_paused.swap(false, SeqCst)
    }
}

/// The progress thread's side.
pub struct Moderator {
    length: Duration,
    end: Instant,
}

impl Moderator {
    pub fn new() -> Self {
        Self { length: SHORTEST_PAUSE, end: Instant::now() }
    }

    /// Starts a pause in which about a fragment should come, so a fast link has next to none.
    pub fn note_received(&mut self, len_bytes: usize, now: Instant) {
        let factor = FRAGMENT_BYTES as f64 / len_bytes.max(FRAGMENT_BYTES / 2) as f64;
        self.length = self.length.mul_f64(factor).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.end = now + self.length;
    }

    /// Until when not to look at what comes, if at all.
    pub fn pause(&self, activity: &Activity, now: Instant) -> Option<Instant> {
        let is_due = self.length > SHORTEST_PAUSE && now < self.end;
        activity.is_paused.store(is_due, SeqCst);
        let pauses = is_due && activity.busy.load(SeqCst) > 0;
        activity.is_paused.fetch_and(pauses, SeqCst);
        pauses.then_some(self.end)
    }
}
