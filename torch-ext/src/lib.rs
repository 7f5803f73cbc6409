//! `shmem_ops._native`: registers the operators with torch, and keeps the process's groups.
//!
//! Each module uses only those after it: `c10d`, `dispatch`, `groups`, `backends`, `bootstrap`,
//! `torch`.

mod backends;
mod bootstrap;
mod c10d;
mod dispatch;
mod groups;
#[cfg(feature = "ascend")]
mod npu;
mod symm;
mod tools;
mod torch;

#[pyo3::pymodule]
mod _native {
    use std::sync::atomic::Ordering::Relaxed;

    use pyo3::exceptions::{PyImportError, PyRuntimeError};
    use pyo3::prelude::*;

    use crate::bootstrap::Member;
    #[pymodule_export]
    use crate::c10d::{
        Ticket, announce_serial, fused_collectives, mark_background, queued, run_collective,
        run_function, set_timeout, start_collective, start_function,
    };
    use crate::dispatch::kernels::KERNELS;
    #[pymodule_export]
    use crate::dispatch::shapes::result_shapes;
    use crate::dispatch::{self, stopwatch};
    use crate::groups;
    #[cfg(feature = "ascend")]
    #[pymodule_export]
    use crate::npu::npu;
    #[pymodule_export]
    use crate::symm::{Receipt, Segment, barrier, quiet, rdma_devices, set_fallback_ucx_home};
    #[pymodule_export]
    use crate::tools::{engines, explain, findings, host, peak_gflops};
    use crate::torch::ffi::bridge;
    use crate::torch::interrupt;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        for (index, kernel) in KERNELS.iter().enumerate() {
            bridge::define(index, &kernel.name, kernel.schema, dispatch::dispatch)
                .map_err(|error| PyImportError::new_err(error.to_string()))?;
        }
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    /// An operator's counts of fused and of serial calls.
    #[pyfunction]
    fn counts(operator: &str) -> (u64, u64) {
        let kernels = KERNELS.iter().filter(|kernel| kernel.operator.name == operator);
        kernels.fold((0, 0), |(fused, serial), kernel| {
            (fused + kernel.fused_calls.load(Relaxed), serial + kernel.serial_calls.load(Relaxed))
        })
    }

    /// Takes in a `shmem_ops._runtime.store.Membership` that has just been made.
    #[pyfunction]
    fn register_group(handle: &Bound<'_, PyAny>, source_checksum: u32) -> PyResult<()> {
        shmem_ops::executor::FRAMEWORK_SOURCE.get_or_init(|| source_checksum);
        let member = Member::new(handle)?;
        handle.py().detach(|| groups::register(member));
        interrupt::take()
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
        interrupt::take().map(|()| message)
    }

    /// Takes a turn on the group's CPUs and moves nothing. Declining fails the peers' call.
    #[pyfunction]
    fn take_turn(py: Python<'_>, group: &str, declines: bool) -> PyResult<()> {
        let outcome = py.detach(|| dispatch::take_turn(group, declines));
        interrupt::take()?;
        outcome.map_err(|error| PyRuntimeError::new_err(format!("shmem-ops: {error}")))
    }

    /// Whether the group's CPUs run fused calls across several hosts.
    #[pyfunction]
    fn spans_hosts(py: Python<'_>, group: &str) -> PyResult<bool> {
        let spans = py.detach(|| {
            groups::find(group)?.with_executor(None, |executor| {
                Ok(executor.team().is_ok_and(|team| team.hosts().are_several()))
            })
        });
        // The group's next call reports an error.
        interrupt::take().map(|()| spans.unwrap_or(false))
    }

    /// How many turns this thread has taken in calls on groups.
    #[pyfunction]
    fn turns() -> u64 {
        dispatch::TURNS.get()
    }

    /// How this thread's latest call failed: `"shapes_differ"` if all ranks called its operator, but
    /// with other arguments, `"declined"` if a peer did so in `take_turn`, and otherwise `"other"`.
    #[pyfunction]
    fn last_failure() -> Option<&'static str> {
        dispatch::LAST_FAILURE.get()
    }

    /// Whether a peer has given up on the group, so that a collective on it may never end.
    #[pyfunction]
    fn peer_gave_up(py: Python<'_>, group: &str) -> PyResult<bool> {
        let gave_up = py.detach(|| groups::find(group).is_ok_and(|own| own.member.peer_gave_up()));
        interrupt::take().map(|()| gave_up)
    }

    /// Starts or stops timing this thread's calls in their executors. Returns the seconds so far.
    #[pyfunction]
    fn time_kernels(running: bool) -> f64 {
        stopwatch::reset(running).as_secs_f64()
    }
}
