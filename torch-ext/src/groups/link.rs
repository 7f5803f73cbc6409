//! How a group's ranks reach each other: connecting on the first call, and giving up.

use std::sync::Arc;
use std::time::Duration;

use shmem_ops::Settings;
use shmem_ops::tensor::Device;
use shmem_symm::{Connection, Error, Store, WaitPolicy};

use super::Group;
use crate::dispatch::Result;
use crate::interrupt;
#[cfg(feature = "ascend")]
use crate::npu::Npu;
use crate::python::PythonGroup;
use crate::store::PythonStore;

/// A store that is silent for this long after its host's death will never answer.
const STORE_SILENCE: Duration = Duration::from_millis(500);

pub enum State {
    Unconnected,
    Team(Box<shmem_ops::Group>),
    #[cfg(feature = "ascend")]
    Npu(Box<Npu>),
    Apart(String),
    /// There is no team, and the ranks may be out of step.
    Broken(Error),
}

/// How a connected group's ranks reach each other.
pub enum Link<'a> {
    Team(&'a mut shmem_ops::Group),
    #[cfg(feature = "ascend")]
    Npu(&'a mut Npu),
    /// Only through the process group, for this reason.
    Apart {
        python: &'a PythonGroup,
        reason: &'a str,
    },
}

impl Group {
    pub(super) fn link<T>(
        &self,
        state: &mut State,
        npu: Option<Device>,
        body: impl FnOnce(Link<'_>) -> Result<T>,
    ) -> Result<T> {
        if let Some(doom) = self.doom.get() {
            self.give_up(state, doom);
        }
        if matches!(state, State::Unconnected) {
            *state = self.connect(npu).inspect_err(|error| {
                if !error.is_recoverable() {
                    self.roll.close();
                    *state = State::Broken(error.clone());
                }
            })?;
        }
        match state {
            State::Team(group) => body(Link::Team(group)),
            #[cfg(feature = "ascend")]
            State::Npu(npu) => body(Link::Npu(npu)),
            State::Apart(reason) => {
                body(Link::Apart { python: &self.python, reason }).map_err(|error| {
                    match error.downcast_ref::<Error>() {
                        Some(error) if !error.is_recoverable() => {
                            let cause = self.cause_of(error);
                            self.give_up(state, &cause);
                            cause.into()
                        }
                        _ => error,
                    }
                })
            }
            State::Broken(error) => Err(Error::Broken(Box::new(error.clone())).into()),
            State::Unconnected => unreachable!("it has just connected"),
        }
    }

    fn give_up(&self, state: &mut State, error: &Error) {
        match state {
            State::Team(group) => group.team.give_up(error),
            #[cfg(feature = "ascend")]
            State::Npu(npu) => _ = npu.group.give_up(error.clone()),
            State::Broken(_) => {}
            State::Unconnected | State::Apart(_) => {
                let _ = self.with_store(|store| {
                    self.roll.leave(store, error);
                    Ok(())
                });
                self.roll.close();
                *state = State::Broken(error.clone());
            }
        }
    }

    /// Whether a peer on this host has given up. The process group tells only a dead rank's
    /// neighbours, and would leave the others waiting for those.
    pub fn is_deserted(&self) -> bool {
        let gone = self.roll.gone();
        let gave_up = |store: &dyn Store, rank| {
            matches!(self.roll.explain(store, &[rank]), Some(Error::GaveUp { .. }))
        };
        !gone.is_empty()
            && self.with_store(|store| Ok(gone.iter().any(|&rank| gave_up(store, rank))))
                == Ok(true)
    }

    /// The process group's errors name an address at best, so look for a rank that is gone.
    fn cause_of(&self, error: &Error) -> Error {
        if *error == Error::Interrupted {
            return Error::Interrupted;
        }
        // A dying process closes its sockets one after another.
        std::thread::sleep(Duration::from_millis(50));
        let cause = self.with_store(|store| Ok(self.roll.explain(store, &self.roll.gone())));
        cause.ok().flatten().unwrap_or_else(|| error.clone())
    }

    #[cfg_attr(not(feature = "ascend"), expect(unused_variables))]
    fn connect(&self, npu: Option<Device>) -> shmem_symm::Result<State> {
        let settings = Settings::from_env();
        let timeout = settings.as_ref().ok().and_then(|settings| settings.timeout);
        let doom = Arc::clone(&self.doom);
        let patience = WaitPolicy {
            timeout: self.python.set_timeout(timeout)?,
            interrupted: Box::new(move || interrupt::poll() || doom.get().is_some()),
            retries: settings.as_ref().map(|settings| settings.retries).unwrap_or_default(),
        };
        #[cfg(feature = "ascend")]
        if let Some(device) = npu {
            let link = self.with_store(|store| {
                let meeting = shmem_symm::Rendezvous::new(store, &self.roll, patience);
                Npu::connect(&meeting, &self.python, settings, device)
            })?;
            let link =
                link.map_or_else(|reason| Ok(Err(reason)), |npu| npu.proven(&self.python))?;
            return Ok(link.map_or_else(State::Apart, |npu| State::Npu(Box::new(npu))));
        }
        let offer = settings.as_ref().map(Settings::offer).map_err(Clone::clone);
        Ok(match self.with_store(|store| self.roll.connect(store, offer, patience))? {
            Connection::Fallback(reason) => State::Apart(reason),
            Connection::Team(team) => {
                let settings = settings.expect("bad settings fail to connect");
                State::Team(Box::new(shmem_ops::Group::new(team, settings)))
            }
        })
    }

    /// Runs `body` with an empty corner of the process group's store.
    pub(super) fn with_store<T>(
        &self,
        body: impl FnOnce(&dyn Store) -> shmem_symm::Result<T>,
    ) -> shmem_symm::Result<T> {
        let watch = |waited: Duration| {
            if interrupt::poll() || self.doom.get().is_some() {
                return Err(Error::Interrupted);
            }
            if waited >= STORE_SILENCE && self.roll.gone().contains(&0) {
                return Err(Error::Gone { rank: 0 });
            }
            let after = self.python.timeout();
            if waited >= after {
                let host = "its host, usually rank 0 of the default group, is stopped or dead";
                return Err(Error::Store(format!("it timed out after {after:?}, so {host}")));
            }
            Ok(())
        };
        let store = PythonStore::open(self.python.rendezvous()?, &watch)?;
        let outcome = body(&store);
        store.close().and(outcome)
    }
}
