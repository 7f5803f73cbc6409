//! Calls into the Python package, for all that involves a process group.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cxx::UniquePtr;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyRuntimeError, PyWarning};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmem_symm::Error;

use crate::arguments::{Arguments, Value};
use crate::bridge::ffi;
use crate::dispatch::Result;
use crate::{groups, interrupt, tensors};

/// How often a wait on the process group looks for an interrupt and at the deadline.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// A `shmem_ops._runtime.groups.GroupHandle`.
pub struct PythonGroup {
    pub object: Py<PyAny>,
    pub name: String,
    pub rank: usize,
    pub size: usize,
    timeout: Mutex<Duration>,
}

impl PythonGroup {
    pub fn new(group: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            name: group.getattr("name")?.extract()?,
            rank: group.getattr("rank")?.extract()?,
            size: group.getattr("size")?.extract()?,
            timeout: Mutex::new(group.call_method0("timeout")?.extract()?),
            object: group.clone().unbind(),
        })
    }

    pub fn resolve(name: &str) -> Result<Self> {
        Ok(attached(|py| {
            Self::new(&py.import("shmem_ops._runtime.groups")?.call_method1("resolve", (name,))?)
        })?)
    }

    /// The longest wait for a peer.
    pub fn timeout(&self) -> Duration {
        *self.timeout.lock().expect("no holder panics")
    }

    /// Sets it, to the process group's present one by default.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<Duration, Error> {
        let default = || attached(|py| self.object.call_method0(py, "timeout")?.extract(py));
        let timeout = timeout.map_or_else(default, Ok)?;
        *self.timeout.lock().expect("no holder panics") = timeout;
        Ok(timeout)
    }

    /// A `shmem_ops._runtime.store.GroupStore`.
    pub fn rendezvous(&self) -> Result<Py<PyAny>, Error> {
        attached(|py| self.object.call_method0(py, "store"))
    }

    /// Compares fingerprints, or passes on a refusal, where there is no team to do it.
    pub fn agree(&self, mine: Result<&str, &str>) -> Result<()> {
        let entry = (mine.is_ok(), mine.unwrap_or_else(|reason| reason));
        let started: Option<(Py<PyAny>, Py<PyAny>)> =
            attached(|py| self.object.call_method1(py, "exchange", entry)?.extract(py))?;
        let Some((work, read)) = started else { return Ok(()) };
        self.await_work(&work)?;
        let all: Vec<(bool, String)> = attached(|py| read.call0(py)?.extract(py))?;
        let note = |(valid, text)| if valid { Ok(text) } else { Err(text) };
        let notes: Vec<_> = all.into_iter().map(note).enumerate().collect();
        Error::conflict(&notes).map_or(Ok(()), |error| Err(error.into()))
    }

    /// Waits for a `torch.distributed.Work` in slices, since its own wait ignores signals.
    fn await_work(&self, work: &Py<PyAny>) -> Result<(), Error> {
        let (start, after) = (Instant::now(), self.timeout());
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
            if groups::find(&self.name).is_ok_and(|group| group.is_deserted()) {
                return Err(Error::Local("a peer gave up".into()));
            }
            if start.elapsed() >= after {
                let what = "waiting on the process group for every rank to start the call";
                return Err(Error::Local(format!("timed out after {after:?} {what}")));
            }
        }
        Ok(())
    }

    /// Fills `results` by way of the process group and torch's own operators.
    pub fn run_serially(
        &self,
        operator: &str,
        reason: &str,
        arguments: &Arguments<'_>,
        results: &[UniquePtr<ffi::Tensor>],
    ) -> Result<()> {
        let harmless = attached(|py| {
            let serial = py.import("shmem_ops._runtime.fallback")?;
            let lend = |tensor: &UniquePtr<ffi::Tensor>| lend(py, tensor);
            let keywords = PyDict::new(py);
            for (name, value) in arguments.0.iter().filter(|entry| entry.0 != "group") {
                let object = match value {
                    Value::None => py.None().into_bound(py),
                    Value::Tensor(tensor) => lend(tensor)?,
                    Value::Str(text) => text.into_bound_py_any(py)?,
                    Value::Int(int) => int.into_bound_py_any(py)?,
                    Value::Ints(ints) => ints.into_bound_py_any(py)?,
                    Value::Bool(flag) => flag.into_bound_py_any(py)?,
                    &Value::DType(code) => {
                        let dtype = tensors::dtype(name, code).expect("the request was checked");
                        py.import("torch")?.getattr(dtype.name)?
                    }
                };
                keywords.set_item(name, object)?;
            }
            let results = results.iter().map(lend).collect::<PyResult<Vec<_>>>()?;
            let disagreement = py.import("shmem_ops._runtime.groups")?.getattr("Disagreement")?;
            match serial.call_method1("run", (&self.object, operator, reason, results, keywords)) {
                // These leave the ranks in step: a warning that was set to raise comes last.
                Err(error)
                    if error.is_instance_of::<PyWarning>(py)
                        || error.is_instance(py, &disagreement) =>
                {
                    Ok(Some(error.value(py).to_string()))
                }
                outcome => outcome.map(|_| None),
            }
        })?;
        harmless.map_or(Ok(()), |text| Err(text.into()))
    }
}

/// The stable ABI cannot make a Python object of a tensor, but the dispatcher can.
pub fn lend<'py>(py: Python<'py>, tensor: &ffi::Tensor) -> PyResult<Bound<'py, PyAny>> {
    ffi::lend_to_python(tensor).map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    py.import("shmem_ops._runtime.fallback")?.call_method0("take_lent")
}

/// Runs `body` with the interpreter, and turns an exception into its message.
pub fn attached<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
    Python::attach(|py| {
        body(py).map_err(|error| {
            if error.is_instance_of::<PyException>(py) {
                return Error::Local(error.value(py).to_string());
            }
            interrupt::keep(error);
            Error::Interrupted
        })
    })
}
