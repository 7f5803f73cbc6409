//! Translates between `tch`'s tensors and the operators' descriptions of them.

use tch::Kind;

use crate::call::{Allocator, Indices, Refusal};
use crate::tensor::{DType, Device, Tensor};

const DTYPES: [(Kind, &str); 15] = [
    (Kind::BFloat16, "bfloat16"),
    (Kind::Half, "float16"),
    (Kind::Float, "float32"),
    (Kind::Int8, "int8"),
    (Kind::Uint8, "uint8"),
    (Kind::Int16, "int16"),
    (Kind::Int, "int32"),
    (Kind::Int64, "int64"),
    (Kind::Double, "float64"),
    (Kind::ComplexHalf, "complex32"),
    (Kind::ComplexFloat, "complex64"),
    (Kind::ComplexDouble, "complex128"),
    (Kind::Bool, "bool"),
    (Kind::Float8e5m2, "float8_e5m2"),
    (Kind::Float8e4m3fn, "float8_e4m3fn"),
];

pub fn dtype(name: &str, kind: Option<Kind>) -> Result<DType, Refusal> {
    let found =
        DTYPES.iter().find(|entry| Some(entry.0) == kind).and_then(|entry| DType::named(entry.1));
    found.ok_or_else(|| {
        Refusal(format!("{name} has an unusual kind, but must have a plain numeric one"))
    })
}

/// Describes the argument called `name`.
pub fn describe(name: &str, tensor: &tch::Tensor) -> Result<Tensor, Refusal> {
    let refuse =
        |given: &str, wanted| Err(Refusal(format!("{name} is {given}, but must be {wanted}")));
    if !tensor.defined() || tensor.is_sparse() || tensor.is_mkldnn() {
        return refuse("undefined, sparse or opaque", "a dense tensor");
    }
    if tensor.device() != tch::Device::Cpu {
        return refuse(&format!("on device {:?}", tensor.device()), "on the CPU");
    }
    // The dispatcher would resolve these on its way to a kernel.
    if tensor.is_conj() || tensor.is_neg() {
        return refuse("a conjugate or negative view", "resolved first");
    }
    let dims = |values: Vec<i64>| values.into_iter().map(|value| value as usize).collect();
    Ok(Tensor {
        dtype: dtype(name, tensor.f_kind().ok())?,
        data: tensor.data_ptr().cast(),
        device: Device::CPU,
        shape: dims(tensor.size()),
        strides_elems: dims(tensor.stride()),
    })
}

pub fn optional(name: &str, tensor: Option<&tch::Tensor>) -> Result<Option<Tensor>, Refusal> {
    tensor.map(|tensor| describe(name, tensor)).transpose()
}

pub fn list(values: &[i64]) -> Indices {
    Indices::new(&[values.len()], values.into())
}

/// A call's results and temporaries.
#[derive(Default)]
pub struct TchAllocator(pub Vec<tch::Tensor>);

impl Allocator for TchAllocator {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        let entry = DTYPES.iter().find(|entry| entry.1 == dtype.name);
        let kind = entry.expect("every type came from the table").0;
        let size: Vec<_> = shape.iter().map(|&len| len as i64).collect();
        let tensor = tch::Tensor::f_empty(size, (kind, tch::Device::Cpu)).map_err(|_| {
            Refusal(format!("there is not enough memory for its result, {dtype}{shape:?}"))
        })?;
        let data = tensor.data_ptr().cast();
        self.0.push(tensor);
        Ok(data)
    }
}
