//! Calls that cannot run as plans. Python runs them, on the process group and torch's operators.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyWarning;
use pyo3::prelude::*;
use shmem_ops::call::Call;
use shmem_ops::executor::{Executor, Fallback, Outcome};
use shmem_symm::{Error, Result, Team};

use crate::bootstrap::Member;
use crate::torch::interrupt;
use crate::torch::invocation::Invocation;
use crate::torch::python::attached;

/// How often a wait on the process group looks for an interrupt and at the deadline.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// Keeps in step the ranks of a group that has no other executor.
pub struct ProcessGroupExecutor {
    member: Arc<Member>,
    fallback: Fallback,
    failure: Option<Error>,
}

impl Executor<Invocation> for ProcessGroupExecutor {
    unsafe fn run(&mut self, call: &Call, invocation: &mut Invocation) -> Result<Outcome> {
        self.take_turn(Ok(&call.fingerprint), invocation)?;
        self.guarded(|this| {
            call.validate(|mine| this.exchange("gather_bytes", (mine, call.device.to_string())))
        })?;
        Ok(Outcome::Fallback(self.fallback.clone()))
    }

    fn take_turn(
        &mut self,
        header: std::result::Result<&str, &str>,
        _: &mut Invocation,
    ) -> Result<()> {
        let mine = (header.is_ok(), header.unwrap_or_else(|reason| reason));
        self.guarded(|this| {
            let all: Vec<(bool, String)> = this.exchange("exchange", mine)?;
            let header = |(is_valid, text)| if is_valid { Ok(text) } else { Err(text) };
            let headers: Vec<_> = all.into_iter().map(header).enumerate().collect();
            Error::conflict(&headers).map_or(Ok(()), Err)
        })
    }

    fn give_up(&mut self, error: Error) -> Error {
        let leave = || {
            let cause = self.member.root_cause(error);
            self.member.leave(&cause);
            cause
        };
        self.failure.get_or_insert_with(leave).clone()
    }

    fn team(&mut self) -> std::result::Result<&mut Team, &str> {
        Err(&self.fallback.reason)
    }
}

impl ProcessGroupExecutor {
    pub fn new(member: Arc<Member>, fallback: Fallback) -> Self {
        Self { member, fallback, failure: None }
    }

    /// Runs `body` unless the ranks are out of step, and notes if it leaves them so.
    fn guarded(&mut self, body: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        body(self).map_err(|error| if error.is_recoverable() { error } else { self.give_up(error) })
    }

    /// Calls a method of the handle that starts a collective, and returns its work with a function
    /// that reads the outcome, or `None` if there is nothing to wait for.
    fn exchange<T, A>(&self, method: &str, arguments: A) -> Result<Vec<T>>
    where
        T: for<'py> FromPyObjectOwned<'py>,
        A: for<'py> pyo3::call::PyCallArgs<'py>,
    {
        let started: Option<(Py<PyAny>, Py<PyAny>)> =
            attached(|py| self.member.handle.call_method1(py, method, arguments)?.extract(py))?;
        let Some((work, read)) = started else { return Ok(Vec::new()) };
        self.await_work(&work)?;
        attached(|py| read.call0(py)?.extract(py))
    }

    /// Waits for a `torch.distributed.Work` in slices, since its own wait ignores signals.
    fn await_work(&self, work: &Py<PyAny>) -> Result<()> {
        let (start, after) = (Instant::now(), self.member.timeout());
        let is_done = |py: Python<'_>| match work.call_method1(py, "wait", (WATCH_EVERY,)) {
            Ok(_) => Ok(true),
            Err(_) if !work.call_method0(py, "is_completed")?.is_truthy(py)? => Ok(false),
            // It failed, or it succeeded just too late.
            Err(_) => work.call_method0(py, "wait").map(|_| true),
        };
        while !attached(is_done)? {
            if interrupt::poll() {
                return Err(Error::Interrupted);
            }
            if self.member.peer_gave_up() {
                return Err(Error::Local("a peer gave up".into()));
            }
            if start.elapsed() >= after {
                let what = "waiting on the process group for every rank to start the call";
                return Err(Error::Local(format!("timed out after {after:?} {what}")));
            }
        }
        Ok(())
    }
}

/// Fills the results of a call that all ranks are making. Returns the text of a warning that was set
/// to raise, which comes last and so leaves the ranks in step, as no other error does.
pub fn run(
    member: &Member,
    call: &Call,
    invocation: &Invocation,
    Fallback { reason, is_serial }: Fallback,
) -> Result<Option<String>> {
    attached(|py| {
        let operator = call.problem.operator;
        let (results, keywords) = invocation.to_python(py, operator)?;
        let arguments = (&member.handle, operator.name, reason, results, keywords, is_serial);
        match py.import("shmem_ops._runtime.fallback")?.call_method1("run", arguments) {
            Err(error) if error.is_instance_of::<PyWarning>(py) => {
                Ok(Some(error.value(py).to_string()))
            }
            outcome => outcome.map(|_| None),
        }
    })
}
