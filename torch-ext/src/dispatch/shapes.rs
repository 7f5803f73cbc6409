//! Works out an operator's results on fake tensors, whose sizes may be symbols.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shmem_ops::call::{Arguments, Extent, Kind, Value};
use shmem_ops::operators;
use shmem_ops::tensor::{DType, Tensor};

type Object<'py> = Bound<'py, PyAny>;

/// The shape and the type's name of each result, given all arguments by name, valid or not.
#[pyfunction]
pub fn result_shapes<'py>(
    operator: &str,
    given: &Object<'py>,
    ranks: usize,
) -> PyResult<Vec<(Vec<Object<'py>>, &'static str)>> {
    let operator =
        operators::named(operator).ok_or_else(|| PyValueError::new_err("no such operator"))?;
    let mut arguments = Arguments::default();
    for parameter in operator.parameters() {
        let object = given.get_item(parameter.name)?;
        let value = match parameter.kind {
            _ if object.is_none() => Value::None,
            // Asking for a symbol's value would tie the compiled code to it.
            Kind::Tensor | Kind::MutableTensor | Kind::OptionalTensor => {
                let shape = vec![0; object.getattr("ndim")?.extract()?];
                Tensor::meta(dtype(&object.getattr("dtype")?)?, &shape).into()
            }
            Kind::Str | Kind::Ints | Kind::Float => Value::None,
            Kind::Int => Value::Int(object.extract()?),
            Kind::Bool => Value::Bool(object.is_truthy()?),
            Kind::OptionalDType => dtype(&object)?.into(),
        };
        arguments.0.push((parameter.name, value));
    }
    let len = |name, dim| given.get_item(name)?.getattr("shape")?.get_item(dim);
    let zero = || 0_i64.into_bound_py_any(given.py());
    let evaluate = |extent: &Extent| match *extent {
        Extent::Same(name, dim) => len(name, dim),
        Extent::Gathered(name, dim) => len(name, dim)?.mul(ranks),
        Extent::Scattered(name, dim) => len(name, dim)?.floor_div(ranks),
        Extent::Sum(name) => {
            given.get_item(name)?.try_iter()?.try_fold(zero()?, |sum, n| sum.add(n?))
        }
        Extent::Zero => zero(),
    };
    let results = (operator.results)(&arguments).into_iter();
    results
        .map(|(shape, dtype)| {
            Ok((shape.0.iter().map(evaluate).collect::<PyResult<_>>()?, dtype.name))
        })
        .collect()
}

/// A call with a type that we do not know is refused when it runs, so any other will do here.
fn dtype(object: &Object<'_>) -> PyResult<DType> {
    let name = object.str()?.to_string();
    Ok(DType::named(name.trim_start_matches("torch.")).unwrap_or(DType::F32))
}
