//! This process's groups, each connected on its first call.
//!
//! A thread may take the interpreter while it holds a group's `state`, but never waits for `state`
//! while it holds the interpreter. The registry's lock is never held while waiting for anything.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::Duration;

use shmem_ops::Settings;
use shmem_ops::tensor::Device;
use shmem_symm::{Connection, Error, Patience, Process, Roll, Store};

use crate::arguments::Arguments;
use crate::dispatch::Result;
use crate::interrupt;
#[cfg(feature = "ascend")]
use crate::npu::{Npu, Route};
use crate::python::PythonGroup;
use crate::store::PythonStore;

/// How often a thread that waits for another's call on the same group looks again.
const QUEUE_PAUSE: Duration = Duration::from_micros(500);

/// A store that is silent for this long after its host's death will never answer.
const STORE_SILENCE: Duration = Duration::from_millis(500);

/// One process's groups, by every name that each has been called.
struct Registry {
    process: Process,
    groups: Mutex<BTreeMap<String, Arc<Group>>>,
    /// A forked child starts afresh, since any of its parent's locks may be held for ever.
    fork: OnceLock<Box<Registry>>,
}

pub struct Group {
    pub python: PythonGroup,
    pub size: usize,
    roll: Roll,
    /// Held for a whole call, so calls on one group take turns and other groups are unaffected.
    /// CPU tensors and NPU tensors each have a link, in that order.
    state: Mutex<[State; 2]>,
    #[cfg(feature = "ascend")]
    route: Route,
    /// The thread that holds `state` and may be running Python code, or 0.
    holder: AtomicI32,
    /// Why no call may go on, as set by a thread that does not hold `state`.
    doom: Arc<OnceLock<Error>>,
}

enum State {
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

/// The group with this name, where `""` is the default group.
pub fn find(name: &str) -> Result<Arc<Group>> {
    if let Some(group) = groups().get(name) {
        return Ok(Arc::clone(group));
    }
    let new = Group::new(PythonGroup::resolve(name)?);
    let mut groups = groups();
    let group = Arc::clone(groups.entry(new.python.name.clone()).or_insert(Arc::clone(&new)));
    groups.insert(name.into(), Arc::clone(&group));
    Ok(group)
}

/// Takes in a process group that has just been made, so that its other ranks notice if this one
/// dies before its first call.
pub fn enrol(python: PythonGroup) {
    let group = Group::new(python);
    // Without it they notice at their timeout, and the program may never use the group with us.
    let _ = group.with_store(|store| group.roll.sign(store));
    let _replaced = groups().insert(group.python.name.clone(), group);
}

/// Forgets a group, or all of them, and ends any call that another thread is making on it.
pub fn release(name: Option<&str>) {
    let doomed = |_: &_, group: &mut Arc<Group>| name.is_none_or(|name| group.python.name == name);
    // Dropping a group can run Python code, so it happens after the lock is given back.
    let released: Vec<_> = groups().extract_if(.., doomed).collect();
    for (_, group) in released {
        group.doom("the group was destroyed during the call");
    }
}

fn groups() -> MutexGuard<'static, BTreeMap<String, Arc<Group>>> {
    static FIRST: OnceLock<Box<Registry>> = OnceLock::new();
    let (process, mut slot) = (Process::current(), &FIRST);
    loop {
        let new =
            || Box::new(Registry { process, groups: Mutex::default(), fork: OnceLock::new() });
        let registry = slot.get_or_init(new);
        if registry.process == process {
            return registry.groups.lock().unwrap_or_else(PoisonError::into_inner);
        }
        slot = &registry.fork;
    }
}

impl Group {
    fn new(python: PythonGroup) -> Arc<Self> {
        Arc::new(Self {
            size: python.size,
            roll: Roll::new(python.rank, python.size),
            python,
            state: Mutex::new([State::Unconnected, State::Unconnected]),
            #[cfg(feature = "ascend")]
            route: Route::default(),
            holder: AtomicI32::new(0),
            doom: Arc::default(),
        })
    }

    /// Runs `body` as the next call between the group's CPUs, connecting first if need be.
    pub fn with_link<T>(&self, body: impl FnOnce(Link<'_>) -> Result<T>) -> Result<T> {
        self.with_link_on(None, body)
    }

    /// The same between its NPUs, if given this rank's.
    pub fn with_link_on<T>(
        &self,
        npu: Option<Device>,
        body: impl FnOnce(Link<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut states = self.take_turn()?;
        self.holder.store(thread_id(), Ordering::Relaxed);
        let result = self.link(&mut states[usize::from(npu.is_some())], npu, body);
        self.holder.store(0, Ordering::Relaxed);
        result.map_err(|error| match (error.downcast_ref(), self.doom.get()) {
            (Some(Error::Interrupted), Some(doom)) => doom.clone().into(),
            _ => error,
        })
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others raise too.
    pub fn refuse(&self, arguments: Option<&Arguments<'_>>, reason: &str) {
        // The refusal is what the caller reports. A failure here shows in the next call.
        let _ = self.with_link_on(self.npu_of(arguments), |link| match link {
            Link::Team(group) => Ok(group.team.refuse(reason)?),
            #[cfg(feature = "ascend")]
            Link::Npu(npu) => npu.refuse(),
            Link::Apart { python, .. } => python.agree(Err(reason)),
        });
    }

    /// The device of a call that is for the link between NPUs.
    #[cfg(feature = "ascend")]
    pub fn npu_of(&self, arguments: Option<&Arguments<'_>>) -> Option<Device> {
        self.route.device(arguments)
    }

    #[cfg(not(feature = "ascend"))]
    pub fn npu_of(&self, _: Option<&Arguments<'_>>) -> Option<Device> {
        None
    }

    /// Waits for other threads' calls. A call that fails here is one that the peers know nothing
    /// of, so the ranks are out of step from then on.
    fn take_turn(&self) -> shmem_symm::Result<MutexGuard<'_, [State; 2]>> {
        loop {
            match self.state.try_lock() {
                Ok(state) => return Ok(state),
                // A panic in a call leaves its team marked as broken, so this hides nothing.
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => {}
            }
            if self.holder.load(Ordering::Relaxed) == thread_id() {
                return Err(self.doom("a signal handler made a call on the group during another"));
            }
            if interrupt::poll() {
                return Err(
                    self.doom("a call was interrupted while it waited for another thread's")
                );
            }
            std::thread::sleep(QUEUE_PAUSE);
        }
    }

    /// Fails every later call on the group with `reason`.
    pub fn doom(&self, reason: &str) -> Error {
        self.doom.get_or_init(|| Error::Local(reason.into())).clone()
    }

    fn link<T>(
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
        let patience = Patience {
            timeout: self.python.set_timeout(timeout)?,
            interrupted: Box::new(move || interrupt::poll() || doom.get().is_some()),
            retries: settings.as_ref().map(|settings| settings.retries).unwrap_or_default(),
        };
        #[cfg(feature = "ascend")]
        if let Some(device) = npu {
            let link = self.with_store(|store| {
                let meeting = shmem_symm::Meeting::new(store, &self.roll, patience);
                Npu::connect(&meeting, &self.python, settings, device)
            })?;
            let link =
                link.map_or_else(|reason| Ok(Err(reason)), |npu| npu.proven(&self.python))?;
            return Ok(link.map_or_else(State::Apart, |npu| State::Npu(Box::new(npu))));
        }
        let offer = settings.as_ref().map(Settings::offer).map_err(Clone::clone);
        Ok(match self.with_store(|store| self.roll.connect(store, offer, patience))? {
            Connection::Apart(reason) => State::Apart(reason),
            Connection::Team(team) => {
                let settings = settings.expect("bad settings fail to connect");
                State::Team(Box::new(shmem_ops::Group::new(team, settings)))
            }
        })
    }

    /// Runs `body` with an empty corner of the process group's store.
    fn with_store<T>(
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

/// Cached, because it is a system call. A fork's copy is stale, but still that thread's alone.
fn thread_id() -> i32 {
    thread_local!(static ID: i32 = rustix::thread::gettid().as_raw_nonzero().get());
    ID.with(|id| *id)
}
