//! The one way to wait for a peer (rule 7).

use std::time::{Duration, Instant};

use crate::protocol::signal::{Doorbell, Stamp};
use crate::{Error, Result};

/// Long enough for a peer that is running now to answer.
const SPINS: usize = 64;

/// Longer than waking takes, which is up to half a millisecond on a busy virtual machine. Otherwise a
/// rank falls asleep while the peer that it woke gets up, and so on in every later call. Yielding
/// gives the core away at once where there are more ranks than cores.
const YIELD_FOR: Duration = Duration::from_millis(1);

/// How often a sleeper checks for what does not ring its doorbell: a death, an interrupt, the deadline.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// When to stop waiting.
pub struct WaitPolicy {
    /// The longest wait for a peer.
    pub timeout: Duration,
    /// Polled during long waits and long calls, on the thread that made the call.
    pub interrupted: Box<dyn Fn() -> bool + Send + Sync>,
    /// How long to persist with a peer on another host whose link has failed.
    pub retries: Retries,
}

/// The attempts to reconnect that follow the first, which is made at once.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    /// How many there are. With none, not even the first is made.
    pub count: u32,
    /// The pause before each.
    pub interval: Duration,
}

impl Default for Retries {
    fn default() -> Self {
        Self { count: 1, interval: Duration::from_secs(1) }
    }
}

impl WaitPolicy {
    /// Waits that only `timeout` cuts short.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, interrupted: Box::new(|| false), retries: Retries::default() }
    }
}

/// A peer's signal that has yet to reach a count.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    /// The rank that sets it.
    pub rank: usize,
    /// Which of that rank's signals it is.
    pub signal: usize,
    /// The count that it must reach.
    pub count: u32,
}

/// Waits until `ready`, which must be followed by a ring of `doorbell` when it comes true.
/// `watch` is given the time spent so far, and ends the wait by failing.
pub(crate) fn until(
    doorbell: &Doorbell,
    ready: impl Fn() -> bool,
    watch: impl Fn(Duration) -> Result<()>,
    timeout: Duration,
) -> Result<()> {
    if spin(&ready) {
        return Ok(());
    }
    let start = Instant::now();
    let mut next_watch = WATCH_EVERY.min(timeout);
    while !ready() {
        let waited = start.elapsed();
        if waited < YIELD_FOR {
            std::thread::yield_now();
        } else if waited < next_watch {
            doorbell.sleep_unless(&ready, next_watch - waited);
        } else {
            // What we waited for may have come during the check, as when a peer exits.
            watch(waited).or_else(|error| match error {
                Error::Interrupted => Err(error),
                _ if ready() => Ok(()),
                _ => Err(error),
            })?;
            next_watch = waited + WATCH_EVERY;
        }
    }
    Ok(())
}

/// Whether `ready` comes true within a few microseconds.
pub(crate) fn spin(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

pub(crate) fn describe(name: &str, wanted: Stamp, seen: Stamp) -> String {
    format!(
        "in epoch {}: its {name} is at epoch {}, count {}, and must reach epoch {}, count {}",
        wanted.epoch, seen.epoch, seen.count, wanted.epoch, wanted.count
    )
}
