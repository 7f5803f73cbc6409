//! Tells which ranks are gone while there is no heap to tell by (rule 8).
//!
//! Each rank holds a liveness socket, which nobody reads. The kernel closes it with the process.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::store::{self, Store};
use crate::bootstrap::fd_socket::{self, FdSocket};
use crate::{Error, MAX_RANKS, Result, detect_host, lock};

/// A rank that has run out of descriptors can only publish why after closing its socket.
const EXIT_REASON_DELAY: Duration = Duration::from_millis(200);

/// One rank's view of who is still in its group.
pub struct Liveness {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    own: Mutex<Option<(FdSocket, Address)>>,
    peers: Mutex<BTreeMap<usize, Address>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The real host, whatever the settings claim: only there can the socket be reached.
    pub host: String,
    socket: String,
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
        let address = self.address().map_err(|error| Error::Local(error.to_string()))?;
        store::write(store, "/liveness", self.rank, &address)
    }

    /// The peers on this host whose liveness sockets are known to have closed.
    pub fn gone(&self) -> Vec<usize> {
        let Some(host) = lock(&self.own).as_ref().map(|own| own.1.host.clone()) else {
            return Vec::new();
        };
        let closed =
            |address: &Address| address.host == host && fd_socket::is_closed(&address.socket);
        lock(&self.peers).iter().filter(|peer| closed(peer.1)).map(|peer| *peer.0).collect()
    }

    /// Why the ranks in `gone` left: the root cause, or `None` if the list is empty.
    pub fn explain(&self, store: &dyn Store, gone: &[usize]) -> Option<Error> {
        let explain = |&rank: &usize| match store::read(store, "/exit_reason", rank) {
            Ok(Some(Ok(reason))) => Error::GaveUp { rank, reason },
            _ => Error::Gone { rank },
        };
        if let Error::Gone { .. } = Error::root_cause(gone.iter().map(explain))? {
            std::thread::sleep(EXIT_REASON_DELAY);
        }
        Error::root_cause(gone.iter().map(explain))
    }

    /// Tells the others that this rank will never make another call, and why.
    pub fn leave(&self, store: &dyn Store, error: &Error) {
        let publish = || store::write(store, "/exit_reason", self.rank, &error.to_string());
        let published = publish();
        self.close();
        // If the store is what failed, the others will find that out for themselves.
        let _ = published.or_else(|_| publish());
    }

    /// The same, without saying why.
    pub fn close(&self) {
        lock(&self.own).take();
    }

    /// Whether `rank`, on any host, has called [`Self::leave`].
    pub(crate) fn has_left(store: &dyn Store, rank: usize) -> bool {
        matches!(store::read::<String>(store, "/exit_reason", rank), Ok(Some(_)))
    }

    /// The address of this rank's liveness socket, which is opened on first use.
    pub(crate) fn address(&self) -> io::Result<Address> {
        let mut own = lock(&self.own);
        if let Some((_, address)) = &*own {
            return Ok(address.clone());
        }
        let (host, socket) = (detect_host(), FdSocket::bind()?);
        let address = Address { host, socket: socket.name.clone() };
        *own = Some((socket, address.clone()));
        Ok(address)
    }

    pub(crate) fn add_peer(&self, rank: usize, address: &Address) {
        lock(&self.peers).insert(rank, address.clone());
    }

    /// Reads the addresses of the ranks that have registered since the last time.
    pub(crate) fn refresh(&self, store: &dyn Store) -> Result<()> {
        let unknown = |&rank: &usize| rank != self.rank && !lock(&self.peers).contains_key(&rank);
        for rank in (0..self.size).filter(unknown) {
            if let Some(Ok(address)) = store::read(store, "/liveness", rank)? {
                self.add_peer(rank, &address);
            }
        }
        Ok(())
    }
}
