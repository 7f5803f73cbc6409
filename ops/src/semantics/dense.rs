//! The three operators that fuse a collective with a dense matmul.

use std::fmt;

use super::checks::{self, require};
use super::{Call, Context, Matmul, Refusal};
use crate::tensor::view::{Sharding, View};
use crate::tensor::{DType, Dims, Tensor};
use crate::{Operand, Pattern};

/// More chunks than this gain no overlap, and only make the plan large.
const MAX_TURNS: usize = 256;

pub fn allgather_matmul(
    context: &mut Context,
    matmul: &Matmul,
    gather_dim: i64,
    gather_index: i64,
    gather_output: bool,
) -> Result<Call, Refusal> {
    require!(
        matches!(gather_index, 0 | 1),
        "gather_index is {gather_index}, but must be 0 to gather a, or 1 to gather b"
    );
    let (Matmul { a, b, .. }, ranks) = (matmul, context.ranks);
    matmul.check(1, if gather_index == 1 { ranks } else { 1 })?;
    let dim = checks::dim("gather_dim", gather_dim, a, last_dim(a))?;
    let (shard, shard_dim, out_dim) =
        if gather_index == 1 { (b, 1, last_dim(a)) } else { (a, dim, dim) };
    let out = matmul.result(context, context.gathered(&matmul.product_shape(), out_dim))?;
    let gathered_shape = context.gathered(&shard.shape, shard_dim);
    checks::addressable(&gathered_shape, a.dtype)?;
    let kept_shape = if gather_output { gathered_shape } else { Dims::from_slice(&[0]) };
    let gathered = context.result(kept_shape, a.dtype, a.device)?;

    let fingerprint = format_args!(
        "allgather_matmul({matmul}, gather_dim={dim}, gather_index={gather_index}, \
         gather_output={gather_output}) on {}",
        a.device.kind
    );
    // Columns of `b` are whole blocks of the result's columns already.
    let sharding = (gather_index == 0).then_some(Sharding { dim, ranks });
    let mut call = matmul.call(Pattern::AllGather, fingerprint, None, rows_of(&out, sharding));
    if gather_output {
        call.bind(Operand::Exchanged, rows_of(&gathered, sharding));
    }
    if gather_index == 1 {
        // (a @ g)^T = g^T @ a^T, in which the gathered columns are rows of the left factor.
        call.views = call.views.map(|view| view.map(View::transposed));
        call.views.swap(Operand::A as usize, Operand::B as usize);
        call.views.swap(Operand::RowScales as usize, Operand::ColScales as usize);
    }
    if let Some(own) = &call.views[Operand::RowScales as usize] {
        let shape = Dims::from_slice(&[own.rows.count().saturating_mul(ranks), 1]);
        let all = context.result(shape, DType::F32, a.device)?;
        call.bind(Operand::ExchangedScales, rows_of(&all, None));
    }
    Ok(call)
}

pub fn matmul_reduce_scatter(
    context: &mut Context,
    matmul: &Matmul,
    scatter_dim: i64,
    reduce_op: &str,
) -> Result<Call, Refusal> {
    matmul.check(1, 1)?;
    let (a, average) = (&matmul.a, checks::average(reduce_op)?);
    let dim = checks::dim("scatter_dim", scatter_dim, a, last_dim(a))?;
    let mut shape = context.scattered("a", &a.shape, dim)?;
    shape[last_dim(a)] = matmul.b.shape[1];
    let out = matmul.result(context, shape)?;

    let fingerprint = format_args!(
        "matmul_reduce_scatter({matmul}, scatter_dim={dim}, reduce_op={reduce_op}) on {}",
        a.device.kind
    );
    let sharding = Some(Sharding { dim, ranks: context.ranks });
    Ok(matmul.call(Pattern::ReduceScatter { average }, fingerprint, sharding, rows_of(&out, None)))
}

pub fn matmul_allreduce(
    context: &mut Context,
    matmul: &Matmul,
    reduce_op: &str,
) -> Result<Call, Refusal> {
    matmul.check(1, 1)?;
    let average = checks::average(reduce_op)?;
    let out = matmul.result(context, matmul.product_shape())?;

    let fingerprint =
        format_args!("matmul_allreduce({matmul}, reduce_op={reduce_op}) on {}", out.device.kind);
    Ok(matmul.call(Pattern::AllReduce { average }, fingerprint, None, rows_of(&out, None)))
}

impl Matmul {
    /// A product with no options.
    pub fn new(a: Tensor, b: Tensor, bias: Option<Tensor>) -> Self {
        Self { a, b, bias, a_scale: None, b_scale: None, comm_turn: 0, out_dtype: None }
    }

    /// Checks the shared arguments, where `depth_shards` ranks' columns of `a` are joined, and
    /// `col_shards` ranks' columns of `b`.
    pub(super) fn check(&self, depth_shards: usize, col_shards: usize) -> Result<(), Refusal> {
        let Self { a, b, bias, comm_turn, .. } = self;
        require!(
            a.shape.len() >= 2,
            "a has shape {:?}, but must be [..., K] with two or more dimensions",
            a.shape
        );
        let k = a.shape[last_dim(a)].saturating_mul(depth_shards);
        require!(
            b.shape.len() == 2 && b.shape[0] == k,
            "b has shape {:?}, but must be [{k}, N] to multiply a of shape {:?}",
            b.shape,
            a.shape
        );
        require!(
            a.dtype.is_float() || a.dtype == DType::I8,
            "a has dtype {}, but must be float16, bfloat16, float32 or int8",
            a.dtype
        );
        require!(b.dtype == a.dtype, "b has dtype {}, but must be {} like a", b.dtype, a.dtype);
        let out_dtype = self.out_dtype();
        require!(
            out_dtype.is_float(),
            "out_dtype is {out_dtype}, but must be float16, bfloat16 or float32"
        );
        self.check_scales()?;
        for (name, tensor) in [("b", b)].into_iter().chain(bias.iter().map(|bias| ("bias", bias))) {
            checks::beside(name, tensor, "a", a)?;
        }
        if let Some(bias) = bias {
            let cols = b.shape[1].saturating_mul(col_shards);
            require!(
                bias.shape[..] == [cols],
                "bias has shape {:?}, but must be [{cols}], one entry for each column of the result",
                bias.shape
            );
            require!(
                bias.dtype == out_dtype
                    || bias.dtype.is_float() && [bias.dtype, DType::I8].contains(&a.dtype),
                "bias has dtype {}, but must be {out_dtype} like the result",
                bias.dtype
            );
        }
        require!(
            *comm_turn >= 0,
            "comm_turn is {comm_turn}, but must be a number of chunks, or 0 for the planner's choice"
        );
        Ok(())
    }

    fn out_dtype(&self) -> DType {
        self.out_dtype.unwrap_or(if self.a.dtype == DType::I8 { DType::BF16 } else { self.a.dtype })
    }

    fn product_shape(&self) -> Dims {
        let mut shape = self.a.shape.clone();
        shape[last_dim(&self.a)] = self.b.shape[1];
        shape
    }

    fn result(&self, context: &mut Context, shape: Dims) -> Result<Tensor, Refusal> {
        context.result(shape, self.out_dtype(), self.a.device)
    }

    pub(super) fn call(
        &self,
        pattern: Pattern,
        fingerprint: fmt::Arguments<'_>,
        a_sharding: Option<Sharding>,
        out: View,
    ) -> Call {
        let mut call = Call::new(pattern, self.a.device, fingerprint);
        call.turns = (self.comm_turn as usize).min(MAX_TURNS);
        call.bind(Operand::A, rows_of(&self.a, a_sharding));
        call.bind(Operand::B, rows_of(&self.b, None));
        if let Some(bias) = &self.bias {
            call.bind(Operand::Bias, View::repeated(bias, out.rows.count()));
        }
        call.views[Operand::RowScales as usize] =
            self.row_scales().map(|x| rows_of(&x, a_sharding));
        call.views[Operand::ColScales as usize] = self.col_scales().map(|x| rows_of(&x, None));
        call.bind(Operand::Out, out);
        call
    }
}

/// The part of a fingerprint that these arguments make.
impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a={}, b={}, ", self.a, self.b)?;
        if let Some(bias) = &self.bias {
            write!(f, "bias={bias}, ")?;
        }
        // A scale is spread over its rows or columns, so each rank may give it in any form.
        for (name, scale) in [("a_scale", &self.a_scale), ("b_scale", &self.b_scale)] {
            scale.iter().try_for_each(|_| write!(f, "{name}=given, "))?;
        }
        write!(f, "comm_turn={}, out_dtype={}", self.comm_turn, self.out_dtype())
    }
}

pub fn last_dim(tensor: &Tensor) -> usize {
    tensor.shape.len() - 1
}

pub fn rows_of(tensor: &Tensor, sharding: Option<Sharding>) -> View {
    View::new(tensor, last_dim(tensor), sharding)
}
