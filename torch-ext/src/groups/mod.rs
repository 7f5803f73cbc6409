//! This process's groups, on each of which calls take turns.
//!
//! A thread may take the interpreter while it holds a group's `state`, but never waits for `state`
//! while it holds the interpreter.

mod link;
mod registry;

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

pub use link::Link;
use link::State;
pub use registry::{enrol, find, release};
use shmem_ops::tensor::Device;
use shmem_symm::{Error, Liveness};

use crate::arguments::Arguments;
use crate::dispatch::Result;
use crate::interrupt;
#[cfg(feature = "ascend")]
use crate::npu::Route;
use crate::python::PythonGroup;

/// How often a thread that waits for another's call on the same group looks again.
const QUEUE_PAUSE: Duration = Duration::from_micros(500);

pub struct Group {
    pub python: PythonGroup,
    roll: Liveness,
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

impl Group {
    fn new(python: PythonGroup) -> Arc<Self> {
        Arc::new(Self {
            roll: Liveness::new(python.rank, python.size),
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
}

/// Cached, because it is a system call. A fork's copy is stale, but still that thread's alone.
fn thread_id() -> i32 {
    thread_local!(static ID: i32 = rustix::thread::gettid().as_raw_nonzero().get());
    ID.with(|id| *id)
}
