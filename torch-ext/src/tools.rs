//! What `shmem-ops explain` and `shmem-ops doctor` ask of Rust.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Answers a `shmem_ops::explain::Question`. Both are JSON.
#[pyfunction]
pub fn explain(py: Python<'_>, question: &str) -> PyResult<String> {
    py.detach(|| shmem_ops::explain::answer(question)).map_err(PyValueError::new_err)
}
