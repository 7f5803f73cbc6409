//! What `shmem-ops explain`, `doctor` and `bench` ask of Rust.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmem_cpu::Elem;
use shmem_ops::settings::Settings;

use crate::backends::HAS_ASCEND;
use crate::torch::framework::TorchEngine;

/// How often `explain` runs Python's signal handlers.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// The types that tile engines multiply, by their names in torch.
const FLOATS: [(&str, Elem); 3] =
    [("bfloat16", Elem::BF16), ("float16", Elem::F16), ("float32", Elem::F32)];

/// Answers a `shmem_ops::analysis::explain::Question`. Both are JSON.
///
/// The planner, the model and the verifier can each take seconds. So they run on a thread of their
/// own, which Ctrl-C leaves to finish unheard.
#[pyfunction]
pub fn explain(py: Python<'_>, question: String) -> PyResult<String> {
    let (reply, mut answer) = mpsc::channel();
    let thread = std::thread::Builder::new().name("shmem-ops-explain".into());
    let worker =
        thread.spawn(move || _ = reply.send(shmem_ops::analysis::explain::answer(&question)))?;
    loop {
        let answer = &mut answer;
        match py.detach(move || answer.recv_timeout(WATCH_EVERY)) {
            Ok(answer) => {
                // A fork that follows should find no other thread.
                let _ = worker.join();
                return answer.map_err(PyValueError::new_err);
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(worker.join().expect_err("it sent no answer"))
            }
        }
    }
}

/// What this build finds on this machine, under the present settings.
#[pyfunction]
pub fn findings(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let (settings, ucx) = (Settings::from_env().ok(), shmem_symm::ucx_version());
    let engines = settings.iter().flat_map(|settings| {
        let for_large = |elem| settings.isa.engine(elem, (4096, 4096, 4096), Some(&TorchEngine));
        FLOATS.map(|(name, elem)| (name, for_large(elem).name()))
    });
    let found = PyDict::new(py);
    found.set_item("engines", engines.collect::<Vec<_>>())?;
    found.set_item("host", host())?;
    found.set_item("has_ascend", HAS_ASCEND)?;
    found.set_item("ucx", ucx.as_ref().ok())?;
    found.set_item("no_ucx", ucx.err())?;
    Ok(found)
}

/// What ranks on one host have in common.
#[pyfunction]
pub fn host() -> String {
    Settings::from_env().map_or_else(|_| shmem_symm::detect_host(), |given| given.host)
}

/// The tile engines that this CPU runs, best first.
#[pyfunction]
pub fn engines() -> Vec<&'static str> {
    shmem_cpu::engines().iter().map(|engine| engine.name()).collect()
}

/// Measures this core's peak arithmetic rate for the type that torch calls `dtype`.
#[pyfunction]
pub fn peak_gflops(dtype: &str) -> PyResult<f64> {
    let float = FLOATS.into_iter().find(|entry| entry.0 == dtype);
    let peak = float.and_then(|(_, elem)| shmem_cpu::engines()[0].peak_gflops(elem));
    peak.ok_or_else(|| PyValueError::new_err("no engine multiplies that type"))
}
