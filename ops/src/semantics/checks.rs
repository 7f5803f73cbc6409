//! Checks that several operators share.

use super::Refusal;
use crate::tensor::{DType, Tensor};

/// Refuses the call with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::semantics::Refusal(format!($($message)+)));
        }
    };
}
pub(super) use require;

pub fn float(name: &str, dtype: DType) -> Result<(), Refusal> {
    require!(
        dtype.is_float(),
        "{name} has dtype {dtype}, but must be float16, bfloat16 or float32"
    );
    Ok(())
}

/// Requires the argument called `name` to be on the device of the one called `first_name`.
pub fn beside(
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

/// Whether `reduce_op` asks for an average.
pub fn average(reduce_op: &str) -> Result<bool, Refusal> {
    require!(
        matches!(reduce_op, "sum" | "avg"),
        "reduce_op is {reduce_op:?}, but must be \"sum\" or \"avg\""
    );
    Ok(reduce_op == "avg")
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

/// Keeps all later arithmetic on sizes from overflowing, even where a dimension is empty.
pub fn addressable(shape: &[usize], dtype: DType) -> Result<(), Refusal> {
    let size_bytes =
        shape.iter().fold(dtype.elem.size_bytes(), |n, &len| n.saturating_mul(len.max(1)));
    require!(size_bytes < 1 << 56, "a {dtype} tensor of shape {shape:?} is too large to address");
    Ok(())
}
