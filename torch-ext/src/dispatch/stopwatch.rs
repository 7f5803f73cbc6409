//! Adds up the time that a thread spends in executors, for `shmem-ops bench`.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    /// `None` unless somebody is asking, so that other calls never read the clock.
    static TOTAL: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Returns the time of the laps so far. Later ones count from zero, or not at all.
pub fn reset(running: bool) -> Duration {
    TOTAL.replace(running.then_some(Duration::ZERO)).unwrap_or_default()
}

pub fn lap<T>(body: impl FnOnce() -> T) -> T {
    let Some(before) = TOTAL.get() else { return body() };
    let start = Instant::now();
    let outcome = body();
    TOTAL.set(Some(before + start.elapsed()));
    outcome
}
