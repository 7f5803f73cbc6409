//! Weights of 8-bit or 4-bit integers that meet floating-point rows, and their scales.

use crate::call::Refusal;
use crate::call::checks::{self, require};
use crate::ir::Elem;
use crate::tensor::{DType, Tensor, View};

/// Whether `weight` is quantised, given the type of the rows that it multiplies.
pub fn is_quantised(weight: &Tensor, rows: DType) -> bool {
    rows.is_float() && matches!(weight.dtype.elem, Elem::I8 | Elem::U8)
}

/// How many rows `weight` must have to meet the `k` columns of the rows called `rows_name`. If it is
/// quantised, it must have a scale.
pub fn stored_rows(
    (name, weight): (&str, &Tensor),
    has_scale: bool,
    (rows_name, rows): (&str, DType),
    k: usize,
) -> Result<usize, Refusal> {
    if !is_quantised(weight, rows) {
        return Ok(k);
    }
    require!(
        has_scale,
        "{name} has dtype {}, but must be {rows} like {rows_name}, unless it is quantised and has a \
         {name}_scale",
        weight.dtype
    );
    let byte_rows = weight.dtype.elem.weight_rows();
    require!(
        k.is_multiple_of(byte_rows),
        "{rows_name} has {k} columns, but must have an even number, as each byte of {name} holds two \
         rows"
    );
    Ok(k / byte_rows)
}

/// Checks the scale called `name` of a quantised `weight`, whose shape is `[..., K, N]` but for the
/// packing. Any leading dimensions count experts, and the scale has them too.
pub fn check(name: &str, scale: &Tensor, weight: &Tensor, rows: DType) -> Result<(), Refusal> {
    let (experts, &[lines, n]) = weight.shape.split_last_chunk().expect("it is a matrix");
    let k = lines.saturating_mul(weight.dtype.elem.weight_rows());
    require!(
        [DType::F32, rows].contains(&scale.dtype),
        "{name} has dtype {}, but must be float32{}",
        scale.dtype,
        if rows == DType::F32 { String::new() } else { format!(" or {rows}") }
    );
    let groups = match scale.shape.strip_prefix(experts) {
        Some(&[cols]) if cols == n => Some(1),
        Some(&[groups, cols] | &[groups, cols, 2]) if cols == n => Some(groups),
        _ => None,
    };
    let lead: String = experts.iter().map(|len| format!("{len}, ")).collect();
    require!(
        groups.is_some_and(|groups| k.is_multiple_of(groups)),
        "{name} has shape {:?}, but must be [{lead}{n}], [{lead}G, {n}] or [{lead}G, {n}, 2], for \
         G groups that divide the weight's {k} rows evenly",
        scale.shape
    );
    checks::same_device(name, scale, "the weight", weight)
}

/// A valid scale as the matrix of a [`crate::ir::Role::GroupScales`]. Experts' groups are stacked.
pub fn view(scale: &Tensor, weight: &Tensor) -> View {
    View::new(scale, (scale.shape.len() - 1).min(weight.shape.len() - 1), None)
}
