//! The operators on `tch::Tensor`, for Rust programs that have no Python.
//!
//! They take CPU tensors, and record no gradients. Otherwise they mean what their namesakes in
//! Python do, and read the same `SHMEM_OPS_*` settings.

mod operators;
mod store;
mod tensors;

use std::time::Duration;

pub use operators::{GatedExperts, Gather, Product, ReduceOp};
pub use shmem_symm::Store;
use shmem_symm::{Liveness, Rendezvous};
pub use store::FolderStore;
use tch::Tensor;

use crate::call::{Arguments, Indices, Operator, Refusal};
use crate::executor::cpu::{CpuExecutor, ScopedThreads};
use crate::executor::{self, Executor};
use crate::settings::{self, Settings};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a group could not connect, or a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// This rank's arguments are wrong. The others get an error too, and the group stays usable.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Something went wrong between the ranks.
    #[error(transparent)]
    Team(#[from] shmem_symm::Error),
    /// The ranks cannot reach each other's memory, for this reason.
    #[error("the ranks cannot reach each other's memory: {0}")]
    Apart(String),
}

/// One rank's part in a group. All ranks make the same calls in the same order.
pub struct Group(CpuExecutor);

impl Group {
    /// Meets the other ranks through an empty `store`. `timeout` is the longest wait for a peer.
    pub fn connect(store: &dyn Store, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        if rank >= size {
            Err(Refusal(format!("rank is {rank}, but must be below the size, {size}")))?;
        }
        let settings = Settings::from_env();
        let policy = settings::wait_policy(settings.as_ref().ok(), timeout);
        let liveness = Liveness::new(rank, size);
        liveness.register(store)?;
        let rendezvous = Rendezvous::new(store, &liveness, policy);
        let connect = || match executor::agree(&rendezvous, size, settings, "cpu")? {
            Ok(settings) => CpuExecutor::connect(rendezvous, settings),
            Err(fallback) => Ok(Err(fallback)),
        };
        let connected = connect().inspect_err(|error| liveness.leave(store, error))?;
        connected.map(Self).map_err(|fallback| Error::Apart(fallback.reason))
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.team.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.team.size()
    }

    /// Returns once every rank has arrived.
    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.0.team.barrier()?)
    }

    /// Runs an operator on tensors that the caller has borrowed, and returns its `N` results.
    fn run<const N: usize>(
        &mut self,
        operator: &Operator,
        arguments: impl FnOnce() -> std::result::Result<Arguments, Refusal>,
    ) -> Result<[Tensor; N]> {
        let (mut results, rank, size) =
            (tensors::TchAllocator::default(), self.rank(), self.size());
        let mut arguments = arguments().map(|given| operator.complete(given));
        if let Ok(given) = &mut arguments
            && let Some((name, tensor)) = operator.surveyed(given)
        {
            // SAFETY: the caller has borrowed it. If it cannot be read, the check refuses it.
            let values = unsafe { Indices::read(name, tensor) }.map(Indices::into_values);
            let gather = |fingerprint: &str, mine: &[u8]| self.0.team.gather(fingerprint, mine);
            operator.survey(given, &values.unwrap_or_default(), size, gather)?;
        }
        let call = arguments
            .and_then(|given| operator.check(&given, rank, size, &mut results))
            // The refusal is what the caller reports. A failure here shows in the next call.
            .inspect_err(|refusal| drop(self.0.team.refuse(&refusal.0)))?;
        let threads = &mut ScopedThreads(tch::get_num_threads().max(1) as usize);
        // SAFETY: the arguments are borrowed and the results held until this returns.
        unsafe { self.0.run(&call, threads) }?;
        let mut results = results.0.into_iter();
        Ok(std::array::from_fn(|_| results.next().expect("the operator has that many")))
    }
}
