//! One group, on which calls take turns.
//!
//! A thread may take the interpreter during its call, but never waits for its turn while it holds
//! the interpreter.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::Duration;

use anyhow::Result;
use shmem_ops::settings::{Backend, Settings};
use shmem_ops::tensor::Device;
use shmem_symm::Error;

use super::queue::{Head, Queue};
use crate::backends::{self, AnyExecutor};
use crate::bootstrap::Member;
use crate::torch::invocation::Invocation;

pub struct Group {
    pub member: Arc<Member>,
    pub queue: Arc<Queue>,
    /// Whether a call has found that the collectives of `torch.distributed` can run as plans.
    pub runs_collectives: AtomicBool,
    /// CPU tensors and NPU tensors each have an executor, in that order.
    slots: Mutex<[Slot; 2]>,
    is_twin: OnceLock<bool>,
    /// The NPU of the latest call, which a refusal that has no tensors is taken to share.
    latest_npu: Mutex<Option<Device>>,
}

/// Empty until its first call. An error is that of a connection which left the ranks out of step.
type Slot = Option<Result<Box<AnyExecutor>, Error>>;

impl Group {
    pub fn new(member: Member) -> Arc<Self> {
        let (queue, runs_collectives, slots, is_twin, latest_npu) = Default::default();
        Arc::new(Self {
            member: Arc::new(member),
            queue,
            runs_collectives,
            slots,
            is_twin,
            latest_npu,
        })
    }

    /// Runs `body` as the next call between the group's CPUs, or its NPUs if given this rank's.
    pub fn with_executor<T>(
        &self,
        npu: Option<Device>,
        body: impl FnOnce(&mut AnyExecutor) -> Result<T>,
    ) -> Result<T> {
        self.with_executor_within(None, npu, body)
    }

    /// The same for a call that may have a timeout of its own.
    pub fn with_executor_within<T>(
        &self,
        timeout: Option<Duration>,
        npu: Option<Device>,
        body: impl FnOnce(&mut AnyExecutor) -> Result<T>,
    ) -> Result<T> {
        let _head = self.enter()?;
        let mut slots = self.lock()?;
        let executor = self.connected(&mut slots[usize::from(npu.is_some())], npu, timeout);
        let result = executor.map_err(Into::into).and_then(|executor| {
            if let Ok(team) = executor.team() {
                team.timeout = timeout.unwrap_or_else(|| self.member.timeout());
            }
            body(executor)
        });
        result.map_err(|error| match (error.downcast_ref(), self.member.poisoned()) {
            (Some(Error::Interrupted), Some(poison)) => poison.clone().into(),
            _ => error,
        })
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others raise too.
    pub fn refuse(&self, invocation: Option<&Invocation>, reason: &str) {
        // The refusal is what the caller reports. A failure here shows in the next call.
        let _ = self.with_executor(self.npu_of(invocation), |executor| {
            Ok(executor.take_turn(Err(reason), &mut Invocation::default())?)
        });
    }

    /// The device of a call, valid or not, if it is for the executor on NPUs.
    pub fn npu_of(&self, invocation: Option<&Invocation>) -> Option<Device> {
        let mut latest = self.latest_npu.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(invocation) = invocation {
            let mut devices = invocation.arguments.tensors().map(|(_, tensor)| tensor.device);
            *latest = devices.find(|device| device.kind == "npu");
        }
        let is_twin = || Settings::from_env().is_ok_and(|found| found.backend == Backend::Twin);
        let twin = self.is_twin.get_or_init(is_twin).then_some(Device::CPU);
        latest.or(twin).filter(|_| backends::HAS_ASCEND)
    }

    fn connected<'a>(
        &self,
        slot: &'a mut Slot,
        npu: Option<Device>,
        timeout: Option<Duration>,
    ) -> Result<&'a mut AnyExecutor, Error> {
        match (&mut *slot, self.member.poisoned()) {
            (Some(Ok(executor)), Some(poison)) => _ = executor.give_up(poison.clone()),
            (None, Some(poison)) => {
                self.member.leave(poison);
                *slot = Some(Err(poison.clone()));
            }
            (None, None) => {
                *slot = Some(Ok(backends::connect(&self.member, npu, timeout).inspect_err(
                    |error| {
                        if !error.is_recoverable() {
                            self.member.liveness.close();
                            *slot = Some(Err(error.clone()));
                        }
                    },
                )?));
            }
            _ => {}
        }
        match slot.as_mut().expect("it has been filled") {
            Ok(executor) => Ok(&mut **executor),
            Err(error) => Err(Error::Broken(Box::new(error.clone()))),
        }
    }

    /// Waits for the calls that were made before this one. A call that fails here is one that the
    /// peers know nothing of, so the ranks are out of step from then on.
    pub fn enter(&self) -> Result<Option<Head<'_>>, Error> {
        let reason = "a call was interrupted while it waited for another thread's";
        self.queue.enter().map_err(|_| self.member.poison(Error::Local(reason.into())))
    }

    /// For the thread at the head of the queue.
    fn lock(&self) -> Result<MutexGuard<'_, [Slot; 2]>, Error> {
        match self.slots.try_lock() {
            Ok(slots) => Ok(slots),
            // A panic in a call leaves its team marked as broken, so this hides nothing.
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                let reason = "a signal handler made a call on the group during another";
                Err(self.member.poison(Error::Local(reason.into())))
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.queue.close();
    }
}
