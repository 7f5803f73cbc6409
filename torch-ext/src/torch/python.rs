//! Calls into Python from code that does not hold the interpreter.

use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use shmem_symm::Error;

use super::ffi::bridge;
use super::interrupt;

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

/// The stable ABI cannot make a Python object of a tensor, but the dispatcher can.
pub fn lend<'py>(py: Python<'py>, tensor: &bridge::Tensor) -> PyResult<Bound<'py, PyAny>> {
    static TAKE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    bridge::lend_to_python(tensor).map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    TAKE.import(py, "shmem_ops._ops._fallback", "take_lent")?.call0()
}
