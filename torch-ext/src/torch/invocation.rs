//! One call as torch made it: its arguments, taken off the dispatcher's stack, and its results.

use std::pin::Pin;

use cxx::UniquePtr;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shmem_ops::call::{Arguments, Call, Indices, Kind, Operator, Parameter, Refusal, Value};
use shmem_ops::tensor::Device;
use smallvec::SmallVec;

use super::ffi::bridge;
use super::python::{attached, lend};
use super::temporaries::Temporaries;
use super::tensors::{self, TorchAllocator};

/// The default has no tensors, and is for calls that move nothing.
#[derive(Default)]
pub struct Invocation {
    pub arguments: Arguments,
    /// The arguments that are tensors.
    inputs: SmallVec<[(&'static str, UniquePtr<bridge::Tensor>); 3]>,
    /// The results that we made, and then any temporaries.
    pub results: SmallVec<[UniquePtr<bridge::Tensor>; 2]>,
    temporaries: Temporaries,
    /// What is wrong with the first argument that could not be described.
    refusal: Option<Refusal>,
}

impl Invocation {
    pub fn take(
        operator: &Operator,
        parameters: &[Parameter],
        mut stack: Pin<&mut bridge::Stack>,
    ) -> Result<Self, cxx::Exception> {
        let mut this =
            Self { arguments: Arguments(Vec::with_capacity(parameters.len())), ..Self::default() };
        for (index, &Parameter { name, kind, .. }) in parameters.iter().enumerate() {
            let stack = stack.as_mut();
            let value = match kind {
                Kind::Tensor | Kind::MutableTensor => {
                    this.hold(operator, name, kind, stack.take_tensor(index)?)
                }
                Kind::OptionalTensor => {
                    this.hold(operator, name, kind, stack.take_optional_tensor(index)?)
                }
                Kind::Str => Ok(Value::Str(stack.take_string(index)?)),
                Kind::Int => Ok(Value::Int(stack.take_int(index)?)),
                Kind::Ints => Ok(Value::Ints(stack.take_ints(index)?)),
                Kind::Float => Ok(Value::Float(stack.take_float(index)?)),
                Kind::Bool => Ok(Value::Bool(stack.take_bool(index)?)),
                Kind::OptionalDType => match stack.take_optional_dtype(index)? {
                    ..0 => Ok(Value::None),
                    code => tensors::dtype(name, code).map(Value::DType),
                },
            };
            match value {
                Ok(Value::None) => {}
                Ok(value) => this.arguments.0.push((name, value)),
                Err(refusal) => _ = this.refusal.get_or_insert(refusal),
            }
        }
        Ok(this)
    }

    /// Checks the call for `rank` of `ranks`, and allocates its results if it is valid.
    pub fn check(
        &mut self,
        operator: &Operator,
        rank: usize,
        ranks: usize,
    ) -> Result<Call, Refusal> {
        self.refusal.take().map_or(Ok(()), Err)?;
        let mut results = TorchAllocator {
            neighbour: &self.inputs[0].1,
            tensors: &mut self.results,
            temporaries: &mut self.temporaries,
        };
        operator.check(&self.arguments, rank, ranks, &mut results)
    }

    /// The values that the operator's survey needs, and where they were, if this call has one. Values
    /// that cannot be read count as none: the call is then refused, or its plan rejects them.
    pub fn read_surveyed(&self, operator: &Operator) -> Option<(Vec<i64>, Device)> {
        let (name, tensor) =
            operator.surveyed(&self.arguments).filter(|_| self.refusal.is_none())?;
        let held = &self.inputs.iter().find(|input| input.0 == name)?.1;
        let values = match tensor.device {
            // SAFETY: we hold the tensor.
            Device::CPU => unsafe { Indices::read(name, tensor) }.ok().map(Indices::into_values),
            _ => attached(|py| {
                lend(py, held)?.call_method0("flatten")?.call_method0("tolist")?.extract()
            })
            .ok(),
        };
        Some((values.unwrap_or_default(), tensor.device))
    }

    /// Every tensor of the call: the arguments, then the results.
    pub fn tensors(&self) -> impl Iterator<Item = &bridge::Tensor> {
        self.inputs.iter().map(|input| &*input.1).chain(self.results.iter().map(|result| &**result))
    }

    /// The results in the operator's order, and the other arguments but the group, by name.
    pub fn to_python<'py>(
        &self,
        py: Python<'py>,
        operator: &Operator,
    ) -> PyResult<(Vec<Bound<'py, PyAny>>, Bound<'py, PyDict>)> {
        let (mut results, keywords) = (Vec::new(), PyDict::new(py));
        for Parameter { name, .. } in operator.parameters().filter(|one| one.name != "group") {
            let object = match self.arguments.get(name) {
                Value::None | Value::Tensor(_) | Value::Indices(_) => py.None().into_bound(py),
                Value::Str(text) => text.into_bound_py_any(py)?,
                Value::Int(int) => int.into_bound_py_any(py)?,
                Value::Ints(ints) => ints.into_bound_py_any(py)?,
                Value::Float(float) => float.into_bound_py_any(py)?,
                Value::Bool(flag) => flag.into_bound_py_any(py)?,
                Value::DType(dtype) => py.import("torch")?.getattr(dtype.name)?,
            };
            keywords.set_item(name, object)?;
        }
        for (name, tensor) in &self.inputs {
            match *name {
                "out" => results.push(lend(py, tensor)?),
                _ => keywords.set_item(name, lend(py, tensor)?)?,
            }
        }
        for tensor in &self.results {
            results.push(lend(py, tensor)?);
        }
        Ok((results, keywords))
    }

    /// Keeps a tensor alive for the call, and describes it.
    fn hold(
        &mut self,
        operator: &Operator,
        name: &'static str,
        kind: Kind,
        tensor: UniquePtr<bridge::Tensor>,
    ) -> Result<Value, Refusal> {
        let Some(given) = tensor.as_ref() else { return Ok(Value::None) };
        let described = tensors::describe(name, given, kind == Kind::MutableTensor);
        self.inputs.push((name, tensor));
        match operator.index_arguments.contains(&name) {
            // SAFETY: we hold the tensor, and it was described a moment ago.
            true => unsafe { Indices::read(name, &described?) }.map(Value::Indices),
            false => described.map(Value::Tensor),
        }
    }
}
