//! The scales of a product whose factors are both int8. A quantised weight's are in `quantised`.

use shmem_cpu::MAX_INT8_DEPTH;

use crate::call::Refusal;
use crate::call::checks::{self, require};
use crate::tensor::{DType, Tensor};

/// Checks what sets int8 operands apart from floating-point ones.
pub fn check(
    a: &Tensor,
    b: &Tensor,
    a_scale: Option<&Tensor>,
    b_scale: Option<&Tensor>,
) -> Result<(), Refusal> {
    let (rows, k, n) = (&a.shape[..a.shape.len() - 1], b.shape[0], b.shape[1]);
    require!(
        a.dtype != DType::I8 || k <= MAX_INT8_DEPTH,
        "a has {k} columns, but int8 operands must have at most {MAX_INT8_DEPTH}, so that \
         their sums fit in int32"
    );
    let check = |name: &str, scale: &Tensor, each: &str, shapes: &[&[usize]]| {
        require!(
            a.dtype == DType::I8,
            "{name} was given, but must be None for {} operands",
            a.dtype
        );
        require!(
            scale.dtype == DType::F32,
            "{name} has dtype {}, but must be float32",
            scale.dtype
        );
        require!(
            is_single(scale) || shapes.contains(&&scale.shape[..]),
            "{name} has shape {:?}, but must be {:?}, one entry for each {each}, or have one entry",
            scale.shape,
            shapes[0]
        );
        checks::same_device(name, scale, "a", a)
    };
    if let Some(scale) = a_scale {
        let flat = rows.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
        check("a_scale", scale, "row of a", &[rows, &[rows, &[1]].concat(), &[flat]])?;
    }
    if let Some(scale) = b_scale {
        check("b_scale", scale, "column of b", &[&[n], &[1, n]])?;
    }
    Ok(())
}

fn is_single(scale: &Tensor) -> bool {
    scale.shape.iter().all(|&len| len == 1)
}

/// A valid scale, seen as having the shape of its `factor` with one index along `depth_dim`.
pub fn spread(scale: &Tensor, factor: &Tensor, depth_dim: usize) -> Tensor {
    let mut shape = factor.shape.clone();
    shape[depth_dim] = 1;
    let mut spread = Tensor::contiguous(scale.data, scale.dtype, scale.device, shape);
    let strides_elems = &mut spread.strides_elems;
    match scale.strides_elems[..] {
        _ if is_single(scale) => strides_elems.fill(0),
        [step] => strides_elems.iter_mut().for_each(|stride| *stride = stride.saturating_mul(step)),
        ref own => strides_elems[..own.len()].copy_from_slice(own),
    }
    spread
}
