//! `shmem_ops._native`: registers the operators with torch, and keeps the process's groups.

mod arguments;
mod bridge;
mod dispatch;
mod groups;
mod host;
mod interrupt;
mod local;
#[cfg(feature = "ascend")]
mod npu;
mod operators;
mod python;
mod segments;
mod stopwatch;
mod store;
mod tensors;
mod tools;

#[pyo3::pymodule]
mod _native {
    use pyo3::exceptions::{PyImportError, PyValueError};
    use pyo3::prelude::*;

    use crate::bridge::ffi;
    use crate::operators::OPERATORS;
    use crate::python::PythonGroup;
    #[pymodule_export]
    use crate::segments::{Receipt, Segment, barrier, quiet};
    #[pymodule_export]
    use crate::tools::{explain, findings};
    use crate::{dispatch, groups, interrupt, stopwatch, tensors};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        for (index, operator) in OPERATORS.iter().enumerate() {
            ffi::define(index, operator.name, &operator.schema)
                .map_err(|error| PyImportError::new_err(error.to_string()))?;
        }
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    /// Each operator's name, with its counts of fused and of serial calls.
    #[pyfunction]
    fn counts() -> Vec<(&'static str, u64, u64)> {
        let collectives = OPERATORS.iter().filter(|op| op.has_group);
        collectives.map(|op| (op.name, op.fused_calls.get(), op.serial_calls.get())).collect()
    }

    /// Takes in a `shmem_ops._runtime.groups.GroupHandle` whose process group has just been made.
    #[pyfunction]
    fn register_group(group: &Bound<'_, PyAny>) -> PyResult<()> {
        let python = PythonGroup::new(group)?;
        group.py().detach(|| groups::enrol(python));
        interrupt::take_interruption().0.map_or(Ok(()), Err)
    }

    /// Lets go of the group with this name, or of all groups.
    #[pyfunction]
    fn release(name: Option<&str>) {
        groups::release(name);
    }

    /// Takes this rank's turn in a call that Python refused. Returns the message to raise.
    #[pyfunction]
    fn refuse(py: Python<'_>, operator: &str, group: &str, reason: &str) -> PyResult<String> {
        let message = py.detach(|| dispatch::refuse(operator, group, reason));
        interrupt::take_interruption().0.map_or(Ok(message), Err)
    }

    /// Whether a peer has given up on the group, so that a collective on it may never end.
    #[pyfunction]
    fn peer_gave_up(py: Python<'_>, group: &str) -> PyResult<bool> {
        let deserted = py.detach(|| groups::find(group).is_ok_and(|group| group.is_deserted()));
        interrupt::take_interruption().0.map_or(Ok(deserted), Err)
    }

    /// The tile engines that this CPU runs, best first.
    #[pyfunction]
    fn engines() -> Vec<&'static str> {
        shmem_cpu::engines().iter().map(|engine| engine.name()).collect()
    }

    /// Starts or stops timing this thread's calls in the CPU executor. Returns the seconds so far.
    #[pyfunction]
    fn time_kernels(running: bool) -> f64 {
        stopwatch::reset(running).as_secs_f64()
    }

    /// Measures this core's peak arithmetic rate for the type that torch calls `dtype`.
    #[pyfunction]
    fn peak_gflops(dtype: &str) -> PyResult<f64> {
        let dtype = tensors::named(dtype).filter(|dtype| dtype.is_float());
        let peak = dtype.and_then(|dtype| shmem_cpu::engines()[0].peak_gflops(dtype.elem));
        peak.ok_or_else(|| PyValueError::new_err("no engine multiplies that type"))
    }
}
