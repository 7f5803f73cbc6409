//! Checks that several operators share.

use crate::tensor::{DType, Tensor};

/// Why a call cannot be made: the argument, what it was, and what would do.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Refuses the call with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::call::Refusal(format!($($message)+)));
        }
    };
}
pub(crate) use require;

pub fn float(name: &str, dtype: DType) -> Result<(), Refusal> {
    require!(
        dtype.is_float(),
        "{name} has dtype {dtype}, but must be float16, bfloat16 or float32"
    );
    Ok(())
}

/// Requires the argument called `name` to be on the device of the one called `first_name`.
pub fn same_device(
    name: &str,
    tensor: &Tensor,
    first_name: &str,
    first: &Tensor,
) -> Result<(), Refusal> {
    let (device, wanted) = (tensor.device, first.device);
    require!(
        device == wanted,
        "{name} is on device {device}, but must be on {wanted} like {first_name}"
    );
    Ok(())
}

/// The index of the dimension that an option names, which must be one of the first `allowed`.
pub fn dim(option: &str, given: i64, tensor: &Tensor, allowed: usize) -> Result<usize, Refusal> {
    let (shape, dims) = (&tensor.shape, tensor.shape.len() as i64);
    require!(dims > 0, "{option} is {given}, but the input is a scalar and must have a dimension");
    let (index, last) = (if given < 0 { given + dims } else { given }, allowed as i64 - 1);
    require!(
        (0..=last).contains(&index),
        "{option} is {given}, but for shape {shape:?} it must be in 0..={last} or {}..={}{}",
        -dims,
        last - dims,
        if last + 1 < dims { ": the last dimension is the one that is multiplied" } else { "" }
    );
    Ok(index as usize)
}

/// Requires that the argument called `name` can be dealt out to the ranks along `dim`.
pub fn divisible(
    name: &str,
    tensor: &Tensor,
    dim: usize,
    chosen_by: &str,
    ranks: usize,
) -> Result<(), Refusal> {
    require!(
        tensor.shape[dim].is_multiple_of(ranks),
        "{name} has shape {:?}, but its dimension {dim}{chosen_by} must be divisible by the \
         group's {ranks} ranks",
        tensor.shape
    );
    Ok(())
}

/// Requires that a plan can write the argument called `name`.
pub fn writable(name: &str, tensor: &Tensor) -> Result<(), Refusal> {
    require!(
        !tensor.may_overlap_itself(),
        "{name} has strides {:?}, but its elements must not share memory, as it may be written",
        tensor.strides_elems
    );
    addressable(&tensor.shape, tensor.dtype)
}

/// Keeps all later arithmetic on sizes from overflowing, even where a dimension is empty.
pub fn addressable(shape: &[usize], dtype: DType) -> Result<(), Refusal> {
    let size_bytes =
        shape.iter().fold(dtype.elem.size_bytes(), |n, &len| n.saturating_mul(len.max(1)));
    require!(size_bytes < 1 << 56, "a {dtype} tensor of shape {shape:?} is too large to address");
    Ok(())
}
