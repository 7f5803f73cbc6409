//! The groups that this process has used, each connected on its first call.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shmem_ops::Settings;
use shmem_symm::{Config, Connection, Error, Patience};

use crate::dispatch::Result;
use crate::python::{self, PythonGroup};

/// By every name that a group has been called. Never locked while waiting for anything.
static GROUPS: Mutex<BTreeMap<String, Arc<Group>>> = Mutex::new(BTreeMap::new());

pub struct Group {
    pub python: PythonGroup,
    pub size: usize,
    /// Held for a whole call, so calls on one group take turns and other groups are unaffected.
    state: Mutex<State>,
}

enum State {
    Unconnected,
    Team(Box<shmem_ops::Group>),
    Apart(String),
    /// Connecting failed in a way that may have left the ranks out of step.
    Broken(Error),
}

/// How a connected group's ranks reach each other.
pub enum Link<'a> {
    Team(&'a mut shmem_ops::Group),
    /// Only through the process group, for this reason.
    Apart {
        python: &'a PythonGroup,
        reason: &'a str,
    },
}

/// The group with this name, where `""` is the default group.
pub fn find(name: &str) -> Result<Arc<Group>> {
    if let Some(group) = lock(&GROUPS).get(name) {
        return Ok(Arc::clone(group));
    }
    let python = PythonGroup::resolve(name)?;
    let (own_name, size) = (python.name.clone(), python.size);
    let new = Arc::new(Group { python, size, state: Mutex::new(State::Unconnected) });
    let mut groups = lock(&GROUPS);
    let group = Arc::clone(groups.entry(own_name).or_insert(new));
    groups.insert(name.into(), Arc::clone(&group));
    Ok(group)
}

/// Forgets a group, or all of them. A heap is unmapped when the last call on it returns.
pub fn release(name: Option<&str>) {
    let doomed = |_: &_, group: &mut Arc<Group>| name.is_none_or(|name| group.python.name == name);
    // Dropping a group can run Python code, so it happens after the lock is given back.
    let released: Vec<_> = lock(&GROUPS).extract_if(.., doomed).collect();
    drop(released);
}

impl Group {
    /// Runs `body` as the group's next call, connecting first if need be.
    pub fn with_link<T>(&self, body: impl FnOnce(Link<'_>) -> Result<T>) -> Result<T> {
        let mut state = lock(&self.state);
        if matches!(*state, State::Unconnected) {
            *state = self.connect().inspect_err(|error| {
                if !error.is_recoverable() {
                    *state = State::Broken(error.clone());
                }
            })?;
        }
        match &mut *state {
            State::Team(group) => body(Link::Team(group)),
            State::Apart(reason) => body(Link::Apart { python: &self.python, reason }),
            State::Broken(error) => Err(Error::Broken(Box::new(error.clone())).into()),
            State::Unconnected => unreachable!("it has just connected"),
        }
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others raise too.
    pub fn refuse(&self, reason: &str) {
        // The refusal is what the caller reports. A failure here shows in the next call.
        let _ = self.with_link(|link| match link {
            Link::Team(group) => Ok(group.team.refuse(reason)?),
            Link::Apart { python, .. } => python.agree(Err(reason)),
        });
    }

    fn connect(&self) -> shmem_symm::Result<State> {
        let settings = Settings::from_env();
        let timeout = settings.as_ref().ok().and_then(|settings| settings.timeout);
        let config = Config {
            rank: self.python.rank,
            size: self.size,
            offer: settings.as_ref().map(Settings::offer).map_err(Clone::clone),
            patience: Patience {
                timeout: timeout.unwrap_or(self.python.timeout),
                interrupted: Box::new(python::interrupted),
            },
        };
        Ok(match self.python.with_store(|store| shmem_symm::connect(store, config))? {
            Connection::Apart(reason) => State::Apart(reason),
            Connection::Team(team) => {
                let settings = settings.expect("bad settings fail to connect");
                State::Team(Box::new(shmem_ops::Group::new(team, settings)))
            }
        })
    }
}

/// A panic in a call leaves its team marked as broken, so a poisoned lock hides nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
