//! The scales of int8 operands.

use shmem_cpu::MAX_INT8_DEPTH;

use super::checks::{self, require};
use super::dense::last_dim;
use super::{Matmul, Refusal};
use crate::tensor::{DType, Dims, Tensor};

impl Matmul {
    /// Checks what sets int8 operands apart from floating-point ones.
    pub(super) fn check_scales(&self) -> Result<(), Refusal> {
        let Self { a, b, .. } = self;
        let (rows, k, n) = (&a.shape[..last_dim(a)], b.shape[0], b.shape[1]);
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
            checks::beside(name, scale, "a", a)
        };
        if let Some(scale) = &self.a_scale {
            let flat = rows.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
            check("a_scale", scale, "row of a", &[rows, &[rows, &[1]].concat(), &[flat]])?;
        }
        if let Some(scale) = &self.b_scale {
            check("b_scale", scale, "column of b", &[&[n], &[1, n]])?;
        }
        Ok(())
    }

    /// `a_scale` in the shape of `a` with one column.
    pub(super) fn row_scales(&self) -> Option<Tensor> {
        let mut shape = self.a.shape.clone();
        shape[last_dim(&self.a)] = 1;
        self.a_scale.as_ref().map(|scale| spread(scale, shape))
    }

    /// `b_scale` in the shape of `b` with one row.
    pub(super) fn col_scales(&self) -> Option<Tensor> {
        self.b_scale.as_ref().map(|scale| spread(scale, Dims::from_slice(&[1, self.b.shape[1]])))
    }
}

fn is_single(scale: &Tensor) -> bool {
    scale.shape.iter().all(|&len| len == 1)
}

/// A scale of one of the valid shapes, seen as having `shape`.
fn spread(scale: &Tensor, shape: Dims) -> Tensor {
    let mut spread = Tensor::contiguous(scale.data, scale.dtype, scale.device, shape);
    let strides_elems = &mut spread.strides_elems;
    match scale.strides_elems[..] {
        _ if is_single(scale) => strides_elems.fill(0),
        [step] => strides_elems.iter_mut().for_each(|stride| *stride = stride.saturating_mul(step)),
        ref own => strides_elems[..own.len()].copy_from_slice(own),
    }
    spread
}
