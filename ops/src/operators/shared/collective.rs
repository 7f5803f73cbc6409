//! What the collectives without a matmul share.

use smallvec::smallvec;

use crate::call::checks::require;
use crate::call::{Arguments, Refusal, Results, Sample, Shape};
use crate::ir::{Access, Elem, Operand, Reduction};
use crate::tensor::DType;

pub const X: Operand = Operand::rows("x", Access::Read);
pub const OUT: Operand = Operand::rows("out", Access::Write);

/// Rows this long copy as fast as one flat array.
const LONG_ROW_ELEMS: usize = 1024;

/// The fewest trailing dimensions that make long rows, short of crossing the sharded one. It
/// ignores strides, which may differ between ranks.
pub fn first_col_dim(shard: &[usize], sharded_dim: usize) -> usize {
    let long = |&dim: &usize| shard[dim..].iter().product::<usize>() >= LONG_ROW_ELEMS;
    (sharded_dim..shard.len()).rfind(long).unwrap_or(sharded_dim)
}

/// One result of `x`'s type, whose shape `reshape` makes of `x`'s.
pub fn result(arguments: &Arguments, reshape: impl FnOnce(Shape) -> Shape) -> Results {
    smallvec![(reshape(Shape::of(arguments, "x")), arguments.tensor("x").dtype)]
}

/// The reduction that `reduce_op` names, if `x` is of a type that has it.
pub fn reduction(reduce_op: &str, dtype: DType) -> Result<Reduction, Refusal> {
    require!(
        !matches!(dtype.elem, Elem::Bytes(_)),
        "x has dtype {dtype}, but must be float16, bfloat16, float32, float64 or an integer type"
    );
    match reduce_op {
        "sum" => Ok(Reduction::Sum),
        "max" => Ok(Reduction::Max),
        "min" => Ok(Reduction::Min),
        "avg" if dtype.is_float() || dtype.elem == Elem::F64 => Ok(Reduction::Avg),
        "avg" => Err(Refusal(format!(
            "reduce_op is \"avg\", but must be \"sum\", \"max\" or \"min\" for x of dtype {dtype}"
        ))),
        _ => Err(Refusal(format!(
            "reduce_op is {reduce_op:?}, but must be \"sum\", \"avg\", \"max\" or \"min\""
        ))),
    }
}

/// A made-up `x` with that many rows.
pub fn sample(sample: &Sample, rows: usize) -> Arguments {
    Arguments::default().with("x", sample.tensor(&[rows, sample.k]))
}
