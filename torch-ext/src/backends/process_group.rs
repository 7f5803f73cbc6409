//! Calls that cannot run as plans. Python runs them, on the process group and torch's operators.

use std::sync::Arc;

use pyo3::exceptions::PyWarning;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use shmem_ops::call::Call;
use shmem_ops::executor::{Executor, Fallback, Outcome};
use shmem_ops::tensor::Device;
use shmem_symm::{Error, Result, Team};

use crate::bootstrap::Member;
use crate::torch::invocation::Invocation;
use crate::torch::python::attached;

const FALLBACK: &str = "shmem_ops._ops._fallback";
const HEADER: &str = "shmem_ops._runtime.header";

/// Keeps in step the ranks of a group that has no other executor.
pub struct ProcessGroupExecutor {
    member: Arc<Member>,
    fallback: Fallback,
    failure: Option<Error>,
}

impl Executor<Invocation> for ProcessGroupExecutor {
    unsafe fn run(&mut self, call: &Call, _: &mut Invocation) -> Result<Outcome> {
        // The header goes with the first thing sent: pair counts if there are any, or else data.
        let mut is_header_due = !self.member.is_simulated;
        self.guarded(|member| {
            call.validate(|mine| {
                is_header_due = false;
                gather(member, &call.fingerprint, mine, call.device)
            })
        })?;
        Ok(Outcome::Fallback(Fallback { is_header_due, ..self.fallback.clone() }))
    }

    fn take_turn(
        &mut self,
        header: std::result::Result<&str, &str>,
        _: &mut Invocation,
    ) -> Result<()> {
        self.guarded(|member| {
            comparing_headers(|py| {
                python_header(py, member, header)?.call_method0("check").map(drop)
            })
        })
    }

    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        device: Device,
        _: &mut Invocation,
    ) -> Result<Vec<u8>> {
        // What a fake group gives.
        let mut all = mine.repeat(self.member.size);
        self.guarded(|member| {
            gather(member, fingerprint, mine, device).map(|joined| all = joined)
        })?;
        Ok(all)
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
    fn guarded(&mut self, body: impl FnOnce(&Member) -> Result<()>) -> Result<()> {
        // There is nobody to keep in step with.
        if self.member.is_simulated {
            return Ok(());
        }
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        body(&self.member)
            .map_err(|error| if error.is_recoverable() { error } else { self.give_up(error) })
    }
}

/// Fills the results of a call. Returns the text of a warning that was set to raise, which comes last
/// and so leaves the ranks in step.
pub fn run(
    member: &Member,
    call: &Call,
    invocation: &Invocation,
    Fallback { reason, is_serial, is_header_due }: Fallback,
) -> Result<Option<String>> {
    static RUN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    comparing_headers(|py| {
        let operator = call.problem.operator;
        let (results, keywords) = invocation.to_python(py, operator)?;
        // As a planner gets it, within its limit.
        keywords.set_item("comm_turn", call.problem.turns)?;
        let header = is_header_due.then(|| python_header(py, member, Ok(&call.fingerprint)));
        let (handle, header) = (&member.handle, header.transpose()?);
        let arguments = (handle, operator.name, reason, results, keywords, is_serial, header);
        match RUN.import(py, FALLBACK, "run")?.call1(arguments) {
            Err(error) if error.is_instance_of::<PyWarning>(py) => {
                Ok(Some(error.value(py).to_string()))
            }
            outcome => outcome.map(|_| None),
        }
    })
}

fn gather(member: &Member, fingerprint: &str, mine: &[u8], device: Device) -> Result<Vec<u8>> {
    comparing_headers(|py| {
        let header = python_header(py, member, Ok(fingerprint))?;
        let arguments = (&member.handle, header, mine, device.to_string());
        py.import(FALLBACK)?.call_method1("gather_counts", arguments)?.extract()
    })
}

/// A `Header` with this rank's fingerprint, or with why it refuses the call.
fn python_header<'py>(
    py: Python<'py>,
    member: &Member,
    header: std::result::Result<&str, &str>,
) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let text = header.unwrap_or_else(|reason| reason);
    let arguments = (&member.handle, header.is_ok(), text, member.timeout());
    CLASS.import(py, HEADER, "Header")?.call1(arguments)
}

/// Runs `body` with the interpreter, and turns its `HeadersDiffer` into the error that says how.
fn comparing_headers<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    attached(|py| match body(py) {
        Err(error) if error.is_instance(py, &py.import(HEADER)?.getattr("HeadersDiffer")?) => {
            let (all,): (Vec<(bool, String)>,) = error.value(py).getattr("args")?.extract()?;
            let header = |(is_valid, text)| if is_valid { Ok(text) } else { Err(text) };
            let headers: Vec<_> = all.into_iter().map(header).enumerate().collect();
            Error::conflict(&headers).map(Err).ok_or(error)
        }
        outcome => outcome.map(Ok),
    })?
}
