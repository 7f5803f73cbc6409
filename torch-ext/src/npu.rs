//! What Python asks of the Ascend executor besides operators: symmetric memory, and graphs' order.

/// `index` is an NPU's, or `None` for the twin's CPU tensors.
#[pyo3::pymodule]
pub mod npu {
    use std::sync::Arc;

    use pyo3::exceptions::PyRuntimeError;
    use pyo3::prelude::*;
    use shmem_ops::executor::ascend::{Allocation, AscendExecutor, sys};
    use shmem_ops::tensor::Device;

    use crate::backends::npu::{TorchDevice, library, one_sided};
    use crate::groups;
    use crate::symm::waiting;

    fn on_group<T: Send>(
        py: Python<'_>,
        function: &str,
        (group, index): (&str, Option<usize>),
        body: impl FnOnce(&mut AscendExecutor, &mut TorchDevice) -> shmem_symm::Result<T> + Send,
    ) -> PyResult<T> {
        let device = index.map_or(Device::CPU, |index| Device { kind: "npu", index: Some(index) });
        waiting(py, function, || {
            groups::find(group)?
                .with_executor(Some(device), |executor| one_sided(executor, device, body))
        })
    }

    /// A symmetric allocation, which the group may free once this object is gone on every rank.
    #[pyclass(frozen, module = "shmem_ops._native.npu")]
    pub struct DeviceSegment {
        allocation: Arc<Allocation>,
        group: String,
        index: Option<usize>,
    }

    #[pymethods]
    impl DeviceSegment {
        #[new]
        fn new(
            py: Python<'_>,
            group: String,
            index: Option<usize>,
            fingerprint: &str,
            len_bytes: u64,
        ) -> PyResult<Self> {
            let allocation = on_group(py, "empty", (&group, index), |executor, torch| {
                executor.allocate(fingerprint, len_bytes, torch)
            })?;
            Ok(Self { allocation, group, index })
        }

        /// Where a tensor finds this rank's part.
        fn address(&self) -> u64 {
            self.index.map_or(self.allocation.host_address, |_| self.allocation.address)
        }

        /// `rows` is an offset, a count, a stride and a length, in bytes. `operand` is a copy's
        /// local address, or a word's value.
        #[expect(clippy::too_many_arguments, reason = "they are the fields of one operation")]
        fn queue(
            &self,
            py: Python<'_>,
            function: &str,
            kind: &str,
            pe: u32,
            rows: (u64, u32, u64, u32),
            operand: i64,
            accepts: u64,
        ) -> PyResult<()> {
            let kind = match kind {
                "put" => sys::ASCEND_ONE_SIDED_PUT,
                "get" => sys::ASCEND_ONE_SIDED_GET,
                "set" => sys::ASCEND_ONE_SIDED_SET,
                "add" => sys::ASCEND_ONE_SIDED_ADD,
                _ => sys::ASCEND_ONE_SIDED_WAIT,
            };
            let (address, rows, stride_bytes, row_bytes) = rows;
            let (local_address, value) = (operand as u64, operand);
            let op = sys::AscendOneSided {
                kind,
                pe,
                address,
                rows,
                stride_bytes,
                row_bytes,
                local_address,
                value,
                accepts,
                ..Default::default()
            };
            on_group(py, function, (&self.group, self.index), |executor, torch| {
                // SAFETY: the caller's tensor is on the device, and torch gives its memory to
                // nothing that runs before this on the stream.
                unsafe { executor.one_sided(&self.allocation, op, torch) }
            })
        }
    }

    #[pyfunction]
    fn barrier(py: Python<'_>, group: &str, index: Option<usize>) -> PyResult<()> {
        on_group(py, "barrier", (group, index), |executor, torch| executor.barrier(torch))
    }

    /// How many of the device's launches have been captured in graphs.
    #[pyfunction]
    fn captures(py: Python<'_>, index: i32) -> PyResult<u64> {
        // An operator ahead of ours in torch_npu's task queue may need the interpreter.
        let count = || library(false)?.captures(index);
        py.detach(count).map_err(PyRuntimeError::new_err)
    }

    /// Gives a graph with such launches its place in their order. `stream` is an `aclrtStream`.
    #[pyfunction]
    fn before_replay(py: Python<'_>, index: i32, stream: usize) -> PyResult<()> {
        // SAFETY: it is torch_npu's current stream.
        let order = || unsafe { library(false)?.before_replay(index, stream as _) };
        py.detach(order).map_err(PyRuntimeError::new_err)
    }
}
