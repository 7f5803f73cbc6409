//! Ranks that have no heap yet publish entries in a store, and wait for each other's.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::store;
use crate::{Error, Liveness, Result, Store, WaitPolicy};

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How often a waiting rank looks for those that are gone.
const LIVENESS_EVERY: Duration = Duration::from_millis(100);

/// What a rank publishes in each phase: a value, or why it has none.
pub type Entry<T> = std::result::Result<T, String>;

/// Ranks that talk through a store.
pub struct Rendezvous<'a> {
    store: &'a dyn Store,
    pub(crate) liveness: &'a Liveness,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) policy: WaitPolicy,
    /// The longest wait for a peer while connecting. It starts as the policy's.
    pub timeout: Duration,
}

impl<'a> Rendezvous<'a> {
    /// For the rank that owns `liveness`.
    pub fn new(store: &'a dyn Store, liveness: &'a Liveness, policy: WaitPolicy) -> Self {
        let (rank, size, timeout) = (liveness.rank, liveness.size, policy.timeout);
        Self { store, liveness, rank, size, policy, timeout }
    }

    /// Publishes `mine` and returns everybody's, or the lowest rank's failure. Each `phase` is
    /// used once.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        phase: &str,
        mine: Entry<T>,
    ) -> Result<Vec<T>> {
        let all = self.exchange(phase, &mine, |_, _| ())?;
        // Ranks that go on without a team need the liveness sockets too, and all are registered now.
        self.liveness.refresh(self.store)?;
        Ok(all)
    }

    /// As [`Self::gather`], and shows `on_arrival` each value as it comes.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        phase: &str,
        mine: &Entry<T>,
        on_arrival: impl Fn(usize, &T),
    ) -> Result<Vec<T>> {
        store::write(self.store, phase, self.rank, mine)?;
        let mut entries: Vec<Option<Entry<T>>> = (0..self.size).map(|_| None).collect();
        while let Some(first_missing) = entries.iter().position(Option::is_none) {
            let (rank, entry) = self.poll(|| {
                for rank in (first_missing..self.size).filter(|&rank| entries[rank].is_none()) {
                    if let Some(entry) = self.read(phase, rank)? {
                        return Ok(Ok((rank, entry)));
                    }
                }
                Ok(Err(first_missing))
            })?;
            entry.iter().for_each(|value| on_arrival(rank, value));
            entries[rank] = Some(entry);
        }
        let checked =
            |(rank, entry): (_, Entry<T>)| entry.map_err(|reason| Error::Setup { rank, reason });
        entries.into_iter().flatten().enumerate().map(checked).collect()
    }

    /// Repeats `attempt`, which gives a value or the rank that it is waiting for.
    pub(crate) fn poll<T>(
        &self,
        mut attempt: impl FnMut() -> Result<std::result::Result<T, usize>>,
    ) -> Result<T> {
        let (start, mut next_check) = (Instant::now(), LIVENESS_EVERY);
        let mut awaited = None;
        loop {
            // Check before the attempt, as a rank that has read every entry may exit.
            let mut gone = Vec::new();
            if start.elapsed() >= next_check {
                self.liveness.refresh(self.store)?;
                (gone, next_check) = (self.liveness.gone(), start.elapsed() + LIVENESS_EVERY);
                // The socket of a rank on another host is out of reach, but not its exit reason.
                gone.extend(awaited.filter(|&rank| Liveness::has_left(self.store, rank)));
            }
            let rank = match attempt()? {
                Ok(value) => return Ok(value),
                Err(rank) => *awaited.insert(rank),
            };
            if let Some(error) = self.liveness.explain(self.store, &gone) {
                return Err(error);
            }
            if (self.policy.interrupted)() {
                return Err(Error::Interrupted);
            }
            let after = self.timeout;
            if start.elapsed() > after {
                let what = "to connect in epoch 1, the first call: it has set no signal yet".into();
                return Err(Error::Timeout { after, rank, what });
            }
            std::thread::sleep((start.elapsed() / 4).min(LONGEST_PAUSE));
        }
    }

    pub(crate) fn read<T: DeserializeOwned>(
        &self,
        phase: &str,
        rank: usize,
    ) -> Result<Option<Entry<T>>> {
        let unreadable = |error| Err(format!("its {phase} is from another version ({error})"));
        Ok(store::read(self.store, phase, rank)?.map(|entry| entry.unwrap_or_else(unreadable)))
    }
}
