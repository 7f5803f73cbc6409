//! What `shmem_ops.symm` needs of the extension. That module checks the arguments.

use anyhow::{Result, bail};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use shmem_symm::{Runs, Update, Word};

use crate::dispatch::message;
use crate::groups;
use crate::torch::interrupt;
use crate::torch::invocation::Invocation;

/// A symmetric allocation, which is unmapped with this object.
#[pyclass(frozen, module = "shmem_ops._native")]
pub struct Segment(shmem_symm::Segment);

/// A put or a get on another host that may be under way.
#[pyclass(frozen, module = "shmem_ops._native")]
pub struct Receipt(shmem_symm::Receipt);

#[pymethods]
impl Receipt {
    /// Returns the bytes that it read, if any.
    fn wait<'py>(&self, py: Python<'py>, function: &str) -> PyResult<Bound<'py, PyByteArray>> {
        waiting(py, function, || Ok(self.0.wait()?)).map(|bytes| PyByteArray::new(py, bytes))
    }
}

#[pymethods]
impl Segment {
    #[new]
    fn new(py: Python<'_>, group: &str, fingerprint: &str, len_bytes: usize) -> PyResult<Self> {
        waiting(py, "empty", || {
            groups::find(group)?.with_executor(None, |executor| {
                let reason = match executor.team() {
                    Ok(team) => return Ok(Self(team.allocate(fingerprint, len_bytes)?)),
                    Err(reason) => reason.to_owned(),
                };
                executor.take_turn(Ok(fingerprint), &mut Invocation::default())?;
                bail!("the ranks cannot reach each other's memory: {reason}")
            })
        })
    }

    /// Where `rank`'s part starts, if it is on this host.
    fn address(&self, rank: usize) -> Option<usize> {
        self.0.address(rank, 0, 0).ok().map(|address| address as usize)
    }

    fn transfer_limit_bytes(&self, function: &str) -> PyResult<usize> {
        raising(function, self.0.transfer_limit_bytes())
    }

    /// Starts to copy `data` into `runs` on another host.
    fn put(
        &self,
        function: &str,
        rank: usize,
        runs: RunsTuple,
        data: &Bound<'_, PyByteArray>,
    ) -> PyResult<Receipt> {
        raising(function, self.0.put(rank, runs_of(runs), data.to_vec())).map(Receipt)
    }

    fn get(&self, rank: usize, runs: RunsTuple) -> PyResult<Receipt> {
        raising("get", self.0.get(rank, runs_of(runs))).map(Receipt)
    }

    fn wake(&self, function: &str, rank: usize) -> PyResult<()> {
        raising(function, self.0.wake(rank))
    }

    /// `word` is an offset and a size, in bytes.
    fn update(
        &self,
        py: Python<'_>,
        function: &str,
        rank: usize,
        word: (usize, usize),
        op: &str,
        values: Vec<i64>,
    ) -> PyResult<i64> {
        let update = match (op, &values[..]) {
            ("add", &[value]) => Update::Add(value),
            ("max", &[value]) => Update::Max(value),
            ("set" | "swap", &[value]) => Update::Swap(value),
            ("compare_swap", &[old, new]) => Update::CompareSwap(old, new),
            _ => return raising(function, Err(format!("there is no update {op}{values:?}"))),
        };
        let update = || self.0.update(rank, word_at(word), update);
        match self.0.is_local(rank) {
            true => raising(function, update()),
            false => waiting(py, function, || Ok(update()?)),
        }
    }

    /// `accepted` says whether a word that is below, at and above `value` ends the wait.
    fn wait_until(
        &self,
        py: Python<'_>,
        word: (usize, usize),
        accepted: [bool; 3],
        value: i64,
        what: &str,
    ) -> PyResult<()> {
        let wanted = |seen: i64| accepted[(seen.cmp(&value) as isize + 1) as usize];
        waiting(py, "wait_until", || Ok(self.0.wait_until(word_at(word), wanted, what)?))
    }
}

/// Returns once every rank of the group has arrived.
#[pyfunction]
pub fn barrier(py: Python<'_>, group: &str) -> PyResult<()> {
    waiting(py, "barrier", || {
        groups::find(group)?.with_executor(None, |executor| match executor.team() {
            Ok(team) => Ok(team.barrier()?),
            Err(_) => Ok(executor.take_turn(Ok("barrier()"), &mut Invocation::default())?),
        })
    })
}

/// Completes this thread's earlier puts on this host, which also orders them.
#[pyfunction]
pub fn quiet(py: Python<'_>, function: &str, group: &str) -> PyResult<()> {
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    waiting(py, function, || Ok(groups::find(group).map(drop)?))
}

/// The RDMA devices that UCX can use. Raises why there are none.
#[pyfunction]
pub fn rdma_devices() -> PyResult<Vec<String>> {
    shmem_symm::rdma_devices().map_err(PyRuntimeError::new_err)
}

/// Names the folder of the UCX to use if the system has none.
#[pyfunction]
pub fn set_fallback_ucx_home(home: std::path::PathBuf) {
    shmem_symm::set_fallback_ucx_home(home);
}

/// The fields of a [`Runs`].
type RunsTuple = (usize, usize, Vec<(usize, usize)>);

fn runs_of((offset_bytes, run_bytes, dims): RunsTuple) -> Runs {
    Runs { offset_bytes, run_bytes, dims }
}

fn word_at((offset_bytes, size_bytes): (usize, usize)) -> Word {
    Word { offset_bytes, wide: size_bytes == 8 }
}

/// Runs `body` without the interpreter. A signal handler's exception comes before its own error.
pub fn waiting<T: Send>(
    py: Python<'_>,
    function: &str,
    body: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| body().map_err(|error| error.to_string()));
    interrupt::take().and_then(|()| raising(function, outcome))
}

fn raising<T>(function: &str, outcome: Result<T, impl ToString>) -> PyResult<T> {
    let text = |reason: String| message(&format!("symm.{function}"), &reason);
    outcome.map_err(|error| PyRuntimeError::new_err(text(error.to_string())))
}
