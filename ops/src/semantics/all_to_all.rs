//! The operators in which every rank has an equal block for every other.

use super::checks::{self, require};
use super::collective::first_col_dim;
use super::dense::{last_dim, rows_of};
use super::{Call, Context, Matmul, Refusal};
use crate::tensor::view::{Sharding, View};
use crate::tensor::{Dims, Tensor};
use crate::{Operand, Pattern};

pub fn all_to_all(context: &mut Context, x: &Tensor) -> Result<Call, Refusal> {
    require!(!x.shape.is_empty(), "x is a scalar, but must have a dimension to split");
    let split = first_col_dim(&block_shape(context, "x", x, 0)?, 0);
    let out = context.result(x.shape.clone(), x.dtype, x.device)?;

    let fingerprint = format_args!("all_to_all(x={x}) on {}", x.device.kind);
    let mut call = Call::new(Pattern::AllToAll, x.device, fingerprint);
    let sharding = Some(Sharding { dim: 0, ranks: context.ranks });
    call.bind(Operand::A, View::new(x, split, sharding));
    call.bind(Operand::Exchanged, View::new(&out, split, sharding));
    Ok(call)
}

pub fn alltoall_matmul(
    context: &mut Context,
    matmul: &Matmul,
    exchange_output: bool,
) -> Result<Call, Refusal> {
    let Matmul { a, b, .. } = matmul;
    checks::float("a", a.dtype)?;
    matmul.check(context.ranks, 1)?;
    let mut shape = block_shape(context, "a", a, 0)?;
    let joined_shape = context.gathered(&shape, last_dim(a));
    shape[last_dim(a)] = b.shape[1];
    let out = context.result(shape, a.dtype, a.device)?;
    let joined = context.exchanged(joined_shape, a, exchange_output)?;

    let fingerprint = format_args!(
        "alltoall_matmul(a={a}, b={b}, exchange_output={exchange_output}) on {}",
        a.device.kind
    );
    let mut call = matmul.call(Pattern::AllToAllMatmul, fingerprint, None, rows_of(&out, None));
    call.bind(Operand::Exchanged, rows_of(&joined, None));
    Ok(call)
}

pub fn matmul_alltoall(context: &mut Context, matmul: &Matmul) -> Result<Call, Refusal> {
    let Matmul { a, b, bias, .. } = matmul;
    checks::float("a", a.dtype)?;
    matmul.check(1, 1)?;
    let mut shape = context.gathered(&a.shape, 0);
    shape[last_dim(a)] = block_shape(context, "b", b, 1)?[1];
    let out = context.result(shape, a.dtype, a.device)?;

    let fingerprint = format_args!("matmul_alltoall(a={a}, b={b}) on {}", a.device.kind);
    let mut call = matmul.call(Pattern::MatmulAllToAll, fingerprint, None, rows_of(&out, None));
    if let Some(bias) = bias {
        // It goes on before the exchange, so it has the product's shape and not the result's.
        call.bind(Operand::Bias, View::repeated(bias, rows_of(a, None).rows.count()));
    }
    Ok(call)
}

/// The shape of what one rank gets, if `tensor` is dealt out along `dim`.
fn block_shape(
    context: &Context,
    name: &str,
    tensor: &Tensor,
    dim: usize,
) -> Result<Dims, Refusal> {
    let (mut shape, ranks) = (tensor.shape.clone(), context.ranks);
    require!(
        shape[dim].is_multiple_of(ranks),
        "{name} has shape {shape:?}, but its dimension {dim} must be divisible by the group's \
         {ranks} ranks"
    );
    shape[dim] /= ranks;
    Ok(shape)
}
