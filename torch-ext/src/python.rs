//! Calls into the Python package, for all that involves a process group.

use std::time::Duration;

use cxx::UniquePtr;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmem_symm::{Error, Store};

use crate::arguments::{Arguments, Value};
use crate::bridge::ffi;
use crate::dispatch::Result;
use crate::tensors;

/// A `shmem_ops._groups.Group`.
pub struct PythonGroup {
    object: Py<PyAny>,
    pub name: String,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
}

impl PythonGroup {
    pub fn resolve(name: &str) -> Result<Self> {
        Ok(attached(|py| {
            let group = py.import("shmem_ops._groups")?.call_method1("resolve", (name,))?;
            Ok(Self {
                name: group.getattr("name")?.extract()?,
                rank: group.getattr("rank")?.extract()?,
                size: group.getattr("size")?.extract()?,
                timeout: group.getattr("timeout")?.extract()?,
                object: group.unbind(),
            })
        })?)
    }

    /// Runs `body` with an empty corner of the process group's store.
    pub fn with_store<T>(
        &self,
        body: impl FnOnce(&dyn Store) -> shmem_symm::Result<T>,
    ) -> shmem_symm::Result<T> {
        let store = attached(|py| self.object.call_method0(py, "rendezvous"));
        let store = PythonStore(store.map_err(Error::Store)?);
        let outcome = body(&store);
        // The store's host may be gone already, and with it any need to tidy up.
        let _ = attached(|py| store.0.call_method0(py, "close"));
        outcome
    }

    /// Compares fingerprints, or passes on a refusal, where there is no team to do it.
    pub fn agree(&self, mine: Result<&str, &str>) -> Result<()> {
        let entry = (mine.is_ok(), mine.unwrap_or_else(|reason| reason));
        let all: Vec<(bool, String)> =
            attached(|py| self.object.call_method1(py, "exchange", entry)?.extract(py))?;
        let called = |rank: usize| (rank, format!("called {}", all[rank].1));
        match all.iter().position(|theirs| *theirs != all[self.rank]) {
            None => Ok(()),
            Some(rank) if all[rank].0 => Err(Error::disagreement([self.rank, rank].map(called)))?,
            Some(rank) => Err(Error::Refused { rank, reason: all[rank].1.clone() })?,
        }
    }

    /// Fills `results` by way of the process group and torch's own operators.
    pub fn run_serially(
        &self,
        operator: &str,
        reason: &str,
        arguments: &Arguments<'_>,
        results: &[UniquePtr<ffi::Tensor>],
    ) -> Result<()> {
        Ok(attached(|py| {
            let serial = py.import("shmem_ops._serial")?;
            // The stable ABI cannot make a Python object of a tensor, but the dispatcher can.
            let lend = |tensor: &UniquePtr<ffi::Tensor>| {
                ffi::lend_to_python(tensor).map_err(|e| PyRuntimeError::new_err(e.to_string()))?;
                serial.call_method0("take_lent")
            };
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
            serial.call_method1("run", (&self.object, operator, reason, results, keywords))?;
            Ok(())
        })?)
    }
}

/// A `shmem_ops._groups.Rendezvous`.
struct PythonStore(Py<PyAny>);

impl Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> shmem_symm::Result<()> {
        attached(|py| self.0.call_method1(py, "set", (key, value)).map(drop)).map_err(Error::Store)
    }

    fn get(&self, key: &str) -> shmem_symm::Result<Option<Vec<u8>>> {
        attached(|py| self.0.call_method1(py, "get", (key,))?.extract(py)).map_err(Error::Store)
    }
}

/// Runs Python's signal handlers, and says whether one raised, as Ctrl-C's does.
pub fn interrupted() -> bool {
    Python::try_attach(|py| py.check_signals().is_err()).unwrap_or(true)
}

/// Runs `body` with the interpreter, and turns an exception into its message.
fn attached<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    Python::attach(|py| body(py).map_err(|error| error.value(py).to_string()))
}
