//! The collectives without a matmul.

use super::{Call, Context, Refusal, checks};
use crate::tensor::Tensor;
use crate::tensor::view::{Sharding, View};
use crate::{Operand, Pattern};

/// Rows this long copy as fast as one flat array.
const LONG_ROW_ELEMS: usize = 1024;

pub fn all_gather(context: &mut Context, x: &Tensor, gather_dim: i64) -> Result<Call, Refusal> {
    let dim = checks::dim("gather_dim", gather_dim, x, x.shape.len())?;
    let out = context.result(context.gathered(&x.shape, dim), x.dtype, x.device)?;

    let fingerprint = format_args!("all_gather(x={x}, gather_dim={dim}) on {}", x.device.kind);
    let mut call = Call::new(Pattern::AllGather, x.device, fingerprint);
    let (split, ranks) = (first_col_dim(&x.shape, dim), context.ranks);
    call.bind(Operand::A, View::new(x, split, None));
    call.bind(Operand::Exchanged, View::new(&out, split, Some(Sharding { dim, ranks })));
    Ok(call)
}

pub fn reduce_scatter(
    context: &mut Context,
    x: &Tensor,
    scatter_dim: i64,
    reduce_op: &str,
) -> Result<Call, Refusal> {
    checks::float("x", x.dtype)?;
    let average = checks::average(reduce_op)?;
    let dim = checks::dim("scatter_dim", scatter_dim, x, x.shape.len())?;
    let out = context.result(context.scattered("x", &x.shape, dim)?, x.dtype, x.device)?;

    let fingerprint = format_args!(
        "reduce_scatter(x={x}, scatter_dim={dim}, reduce_op={reduce_op}) on {}",
        x.device.kind
    );
    let mut call = Call::new(Pattern::ReduceScatter { average }, x.device, fingerprint);
    let (split, ranks) = (first_col_dim(&out.shape, dim), context.ranks);
    call.bind(Operand::A, View::new(x, split, Some(Sharding { dim, ranks })));
    call.bind(Operand::Out, View::new(&out, split, None));
    Ok(call)
}

pub fn all_reduce(context: &mut Context, x: &Tensor, reduce_op: &str) -> Result<Call, Refusal> {
    checks::float("x", x.dtype)?;
    let average = checks::average(reduce_op)?;
    let out = context.result(x.shape.clone(), x.dtype, x.device)?;

    let fingerprint = format_args!("all_reduce(x={x}, reduce_op={reduce_op}) on {}", x.device.kind);
    let mut call = Call::new(Pattern::AllReduce { average }, x.device, fingerprint);
    let split = first_col_dim(&x.shape, 0);
    call.bind(Operand::A, View::new(x, split, None));
    call.bind(Operand::Out, View::new(&out, split, None));
    Ok(call)
}

/// The fewest trailing dimensions that make long rows, short of crossing the sharded one. It
/// ignores strides, which may differ between ranks.
pub fn first_col_dim(shard: &[usize], sharded_dim: usize) -> usize {
    let long = |&dim: &usize| shard[dim..].iter().product::<usize>() >= LONG_ROW_ELEMS;
    (sharded_dim..shard.len()).rfind(long).unwrap_or(sharded_dim)
}
