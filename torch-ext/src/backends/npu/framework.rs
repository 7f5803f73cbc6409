//! What torch does for the Ascend executor: it lends its stream, and makes tensors contiguous.

use pyo3::prelude::*;
use shmem_ops::executor::ascend::{DeviceFramework, Placement, sys};
use shmem_ops::ir::{Access, Operand};
use shmem_ops::tensor::{Device, View};
use shmem_symm::Error;

use crate::torch::ffi::bridge;
use crate::torch::python::{self, attached};
use crate::torch::{interrupt, tensors};

/// Runs `body` with the interpreter. The executor takes errors as text.
pub fn ask<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    attached(body).map_err(|error| error.to_string())
}

pub fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("shmem_ops._runtime.npu")
}

/// torch's part in one call.
pub struct TorchDevice<'a> {
    device: Device,
    tensors: Vec<&'a bridge::Tensor>,
    /// Each contiguous copy, and if it is written, the view that it has yet to be copied to.
    copies: Vec<(Py<PyAny>, Option<Py<PyAny>>)>,
}

impl<'a> TorchDevice<'a> {
    /// For a call whose views are of `tensors`.
    pub fn new(device: Device, tensors: Vec<&'a bridge::Tensor>) -> Self {
        Self { device, tensors, copies: Vec::new() }
    }
}

impl DeviceFramework for TorchDevice<'_> {
    fn place(
        &mut self,
        view: &View,
        operand: Operand,
        must_copy: bool,
        fractal_shape: Option<[usize; 2]>,
    ) -> Result<Placement, String> {
        let is_source = |tensor: &&&bridge::Tensor| {
            tensors::describe("", tensor, false)
                .is_ok_and(|t| (t.data, t.dtype.elem) == (view.data, view.elem))
        };
        let Some(tensor) = self.tensors.iter().find(is_source) else {
            return Ok(Placement::AsViewed);
        };
        let levels = view.rows.levels().iter().chain(view.cols.levels());
        let (shape, strides): (Vec<_>, Vec<_>) = levels.map(|l| (l.len, l.stride_elems)).unzip();
        ask(|py| {
            let uses = (operand.access != Access::Write, operand.access != Access::Read);
            let (tensor, helpers) = (python::lend(py, tensor)?, helpers(py)?);
            if !must_copy {
                match &*helpers
                    .call_method1("memory_format", (&tensor, fractal_shape))?
                    .extract::<String>()?
                {
                    "strided" => return Ok(Placement::AsViewed),
                    "fractal" => return Ok(Placement::Fractal),
                    _ => {}
                }
            }
            let made = helpers.call_method1("contiguous_copy", (tensor, shape, strides, uses))?;
            let (copy, target): (Py<PyAny>, _) = made.extract()?;
            let address: usize = copy.call_method0(py, "data_ptr")?.extract(py)?;
            self.copies.push((copy, target));
            Ok(Placement::Copy(address as *mut u8))
        })
    }

    fn accepts(&self, given: Device) -> Result<(), String> {
        match self.device {
            own if own == given => Ok(()),
            own => Err(format!("its tensors are on device {given}, but the group's are on {own}")),
        }
    }

    fn check_interrupt(&self) -> Result<(), Error> {
        if interrupt::poll() { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<*mut u8, String> {
        ask(|py| {
            let copy = helpers(py)?.call_method1("upload", (bytes, self.device.to_string()))?;
            let address: usize = copy.call_method0("data_ptr")?.extract()?;
            self.copies.push((copy.unbind(), None));
            Ok(address as *mut u8)
        })
    }

    fn download(&mut self) -> Result<Vec<u8>, String> {
        let (copy, _) = self.copies.last().expect("there was an upload");
        ask(|py| copy.call_method0(py, "tolist")?.extract(py))
    }

    fn stream(&mut self) -> Result<sys::AscendStream, String> {
        let Some(index) = self.device.index else { return Ok(Default::default()) };
        let [handle, enqueue]: [usize; 2] =
            ask(|py| helpers(py)?.call_method1("stream", (index,))?.extract())?;
        Ok(sys::AscendStream { handle: handle as _, enqueue: enqueue as _ })
    }

    fn copy_back(&mut self) -> Result<(), String> {
        self.copies.iter().try_for_each(|(copy, target)| match target {
            Some(target) => ask(|py| target.call_method1(py, "copy_", (copy,)).map(drop)),
            None => Ok(()),
        })
    }
}
