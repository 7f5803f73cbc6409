//! Tells which ranks are gone while there is no heap to tell by (rule 8).
//!
//! Each rank holds a beacon, which is a socket that nobody reads. It closes with the process.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::handoff::{self, Port};
use crate::store::{self, Store};
use crate::{Error, MAX_RANKS, Result, detect_host};

/// A rank that has run out of descriptors can only say so once it has closed its beacon.
const EXCUSE_DELAY: Duration = Duration::from_millis(200);

/// One rank's view of who is still in its group.
pub struct Liveness {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    own: Mutex<Option<(Port, Beacon)>>,
    peers: Mutex<BTreeMap<usize, Beacon>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Beacon {
    /// The real host, whatever the settings claim: only there can the port be reached.
    pub host: String,
    port: String,
}

impl Liveness {
    /// For rank `rank` of `size`.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, own: Mutex::default(), peers: Mutex::default() }
    }

    /// Lets the others notice if this process ends before it connects. Waits for nobody.
    pub fn register(&self, store: &dyn Store) -> Result<()> {
        if !(2..=MAX_RANKS).contains(&self.size) {
            return Ok(());
        }
        let beacon = self.light().map_err(|error| Error::Local(error.to_string()))?;
        store::write(store, "/beacon", self.rank, &beacon)
    }

    /// The peers on this host whose beacons are known to have closed.
    pub fn gone(&self) -> Vec<usize> {
        let Some(host) = lock(&self.own).as_ref().map(|own| own.1.host.clone()) else {
            return Vec::new();
        };
        let closed = |beacon: &Beacon| beacon.host == host && handoff::is_closed(&beacon.port);
        lock(&self.peers).iter().filter(|peer| closed(peer.1)).map(|peer| *peer.0).collect()
    }

    /// The root cause of the ranks in `gone` being so, if there are any.
    pub fn explain(&self, store: &dyn Store, gone: &[usize]) -> Option<Error> {
        let explain = |&rank: &usize| match store::read(store, "/excuse", rank) {
            Ok(Some(Ok(reason))) => Error::GaveUp { rank, reason },
            _ => Error::Gone { rank },
        };
        if let Error::Gone { .. } = Error::root_cause(gone.iter().map(explain))? {
            std::thread::sleep(EXCUSE_DELAY);
        }
        Error::root_cause(gone.iter().map(explain))
    }

    /// Tells the others that this rank will never make another call, and why.
    pub fn leave(&self, store: &dyn Store, error: &Error) {
        let excuse = || store::write(store, "/excuse", self.rank, &error.to_string());
        let excused = excuse();
        self.close();
        // If the store is what failed, the others will find that out for themselves.
        let _ = excused.or_else(|_| excuse());
    }

    /// The same, without saying why.
    pub fn close(&self) {
        lock(&self.own).take();
    }

    /// This rank's beacon.
    pub(crate) fn light(&self) -> io::Result<Beacon> {
        let mut own = lock(&self.own);
        if let Some((_, beacon)) = &*own {
            return Ok(beacon.clone());
        }
        let (host, port) = (detect_host(), Port::bind()?);
        let beacon = Beacon { host, port: port.name.clone() };
        *own = Some((port, beacon.clone()));
        Ok(beacon)
    }

    pub(crate) fn note(&self, rank: usize, beacon: &Beacon) {
        lock(&self.peers).insert(rank, beacon.clone());
    }

    /// Notes the beacons of those who have signed.
    pub(crate) fn read(&self, store: &dyn Store) -> Result<()> {
        let unknown = |&rank: &usize| rank != self.rank && !lock(&self.peers).contains_key(&rank);
        for rank in (0..self.size).filter(unknown) {
            if let Some(Ok(beacon)) = store::read(store, "/beacon", rank)? {
                self.note(rank, &beacon);
            }
        }
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
