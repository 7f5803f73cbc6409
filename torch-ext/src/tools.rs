//! What `shmem-ops explain` and `shmem-ops doctor` ask of Rust.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmem_ops::Settings;
use shmem_ops::tensor::DType;

use crate::host::Torch;

/// Answers a `shmem_ops::analysis::explain::Question`. Both are JSON.
#[pyfunction]
pub fn explain(py: Python<'_>, question: &str) -> PyResult<String> {
    py.detach(|| shmem_ops::analysis::explain::answer(question)).map_err(PyValueError::new_err)
}

/// What this build finds on this machine, under the present settings.
#[pyfunction]
pub fn findings(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let (settings, ucx) = (Settings::from_env().ok(), shmem_symm::ucx_version());
    let engines = settings.iter().flat_map(|settings| {
        let engine = |dtype: DType| settings.isa.engine(dtype.elem, Some(&Torch)).name();
        [DType::BF16, DType::F16, DType::F32].map(|dtype| (dtype.name, engine(dtype)))
    });
    let found = PyDict::new(py);
    found.set_item("engines", engines.collect::<Vec<_>>())?;
    found.set_item("host", settings.map_or_else(shmem_symm::detect_host, |given| given.host))?;
    found.set_item("has_ascend", cfg!(feature = "ascend"))?;
    found.set_item("ucx", ucx.as_ref().ok())?;
    found.set_item("no_ucx", ucx.err())?;
    Ok(found)
}
