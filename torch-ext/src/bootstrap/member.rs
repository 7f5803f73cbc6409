//! What all of a group's executors share on one rank.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use shmem_ops::settings::{self, Settings};
use shmem_symm::{Error, Liveness, Result, Store, WaitPolicy};

use super::store::PythonStore;
use crate::torch::interrupt;
use crate::torch::python::attached;

/// A store that is silent for this long after its host's death will never answer.
const STORE_SILENCE: Duration = Duration::from_millis(500);

pub struct Member {
    /// A `shmem_ops._runtime.store.Membership`.
    pub handle: Py<PyAny>,
    pub name: String,
    pub rank: usize,
    pub size: usize,
    /// Whether the other ranks do not exist, as on torch's `"fake"` back end.
    pub is_simulated: bool,
    pub has_process_group: bool,
    pub liveness: Liveness,
    timeout: Mutex<Duration>,
    /// Why no call may go on. Any thread may set it, even during another's call.
    poison: OnceLock<Error>,
}

impl Member {
    pub fn new(handle: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (rank, size) = (handle.getattr("rank")?.extract()?, handle.getattr("size")?.extract()?);
        Ok(Self {
            name: handle.getattr("name")?.extract()?,
            rank,
            size,
            is_simulated: handle.getattr("is_simulated")?.extract()?,
            has_process_group: handle.get_type().hasattr("process_group")?,
            liveness: Liveness::new(rank, size),
            timeout: Mutex::new(handle.call_method0("timeout")?.extract()?),
            poison: OnceLock::new(),
            handle: handle.clone().unbind(),
        })
    }

    /// The longest wait for a peer.
    pub fn timeout(&self) -> Duration {
        *self.timeout.lock().expect("no holder panics")
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock().expect("no holder panics") = timeout;
    }

    /// How a connection that is made now waits. That also renews [`Self::timeout`].
    pub fn wait_policy(self: &Arc<Self>, settings: Option<&Settings>) -> Result<WaitPolicy> {
        let timeout = attached(|py| self.handle.call_method0(py, "timeout")?.extract(py))?;
        let (policy, member) = (settings::wait_policy(settings, timeout), Arc::downgrade(self));
        self.set_timeout(policy.timeout);
        let interrupted = move || member.upgrade().is_none_or(|member| member.is_interrupted());
        Ok(WaitPolicy { interrupted: Box::new(interrupted), ..policy })
    }

    /// Fails every later call on the group, and any that is waiting now. Returns the first cause.
    pub fn poison(&self, error: Error) -> Error {
        self.poison.get_or_init(|| error).clone()
    }

    pub fn poisoned(&self) -> Option<&Error> {
        self.poison.get()
    }

    /// Tells the peers that this rank will make no more calls, where no executor can.
    pub fn leave(&self, error: &Error) {
        let _ = self.with_store(|store| {
            self.liveness.leave(store, error);
            Ok(())
        });
        self.liveness.close();
    }

    /// Whether a peer on this host has given up. The process group tells only a dead rank's
    /// neighbours, and would leave the others waiting for those.
    pub fn peer_gave_up(&self) -> bool {
        let gone = self.liveness.gone();
        let gave_up = |store: &dyn Store, rank| {
            matches!(self.liveness.explain(store, &[rank]), Some(Error::GaveUp { .. }))
        };
        !gone.is_empty()
            && self.with_store(|store| Ok(gone.iter().any(|&rank| gave_up(store, rank))))
                == Ok(true)
    }

    /// The process group's errors name an address at best, so look for a rank that is gone.
    pub fn root_cause(&self, error: Error) -> Error {
        if error == Error::Interrupted || self.poisoned().is_some() {
            return error;
        }
        // A dying process closes its sockets one after another.
        std::thread::sleep(Duration::from_millis(50));
        let cause =
            self.with_store(|store| Ok(self.liveness.explain(store, &self.liveness.gone())));
        cause.ok().flatten().unwrap_or(error)
    }

    /// Runs `body` with a new namespace in the group's store.
    pub fn with_store<T>(&self, body: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        let watch = |waited: Duration| {
            if self.is_interrupted() {
                return Err(Error::Interrupted);
            }
            if waited >= STORE_SILENCE && self.liveness.gone().contains(&0) {
                return Err(Error::Gone { rank: 0 });
            }
            let after = self.timeout();
            if waited >= after {
                let host = "its host, usually rank 0 of the default group, is stopped or dead";
                return Err(Error::Store(format!("it timed out after {after:?}, so {host}")));
            }
            Ok(())
        };
        let store =
            PythonStore::open(attached(|py| self.handle.call_method0(py, "store"))?, &watch)?;
        let outcome = body(&store);
        store.close().and(outcome)
    }

    fn is_interrupted(&self) -> bool {
        interrupt::poll() || self.poisoned().is_some()
    }
}
