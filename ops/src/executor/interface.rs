//! What every executor does.

use std::any::Any;

use shmem_symm::{Error, Result, Team};

use crate::call::Call;
use crate::tensor::Device;

/// One rank's means of running a group's calls, with the help of the caller's framework `F`.
pub trait Executor<F>: Any + Send {
    /// Runs or queues a call, or else takes its turn and leaves the work to the caller. Either way
    /// all ranks are making it.
    ///
    /// # Safety
    /// The tensors that `call` was made from must be alive and as described. Nothing else may write
    /// them, or read the results, until this returns or the framework's stream has run the call.
    unsafe fn run(&mut self, call: &Call, framework: &mut F) -> Result<Outcome>;

    /// Takes this rank's turn in a call that moves nothing: one with a fingerprint that all ranks
    /// must share, or one that this rank refuses for a reason, so that the others fail too.
    fn take_turn(
        &mut self,
        header: std::result::Result<&str, &str>,
        framework: &mut F,
    ) -> Result<()>;

    /// Makes a call that joins every rank's `mine` on the host. The fingerprint settles its length,
    /// and `device` is where the caller's tensors are.
    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        device: Device,
        framework: &mut F,
    ) -> Result<Vec<u8>>;

    /// Fails all later calls, on every rank, because of `error`. Returns what to report.
    fn give_up(&mut self, error: Error) -> Error;

    /// The ranks' symmetric memory on their CPUs, or why there is none.
    fn team(&mut self) -> std::result::Result<&mut Team, &str>;
}

/// What became of a call.
pub enum Outcome {
    /// It ran as a plan.
    Fused,
    /// The caller must run it on the process group.
    Fallback(Fallback),
}

/// Why and how calls run on the process group. It is the same on all ranks.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// What keeps them from running fused.
    pub reason: String,
    /// Whether the user has asked for no pipeline.
    pub is_serial: bool,
    /// Whether the caller has yet to compare the ranks' call headers, which it can do with its data.
    pub is_header_due: bool,
}

impl From<String> for Fallback {
    fn from(reason: String) -> Self {
        Self { reason, is_serial: false, is_header_due: false }
    }
}
