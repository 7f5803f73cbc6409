//! `allgather_matmul`: every rank multiplies every rank's rows, as they arrive.

mod planner;
mod stacked;

use planner::{GATHERED, GATHERED_SCALES, planner};
use smallvec::smallvec;

use super::shared::dense::{self, A, A_SCALE, B, B_SCALE, Dense, OUT};
use super::{all_gather, matmul};
use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Context, Halves, Operator, Problem, Refusal, Shape};
use crate::ir::Matrix;
use crate::tensor::{DType, Dims, Sharding, View};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "allgather_matmul",
    schema: "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, Tensor? a_scale=None, \
             Tensor? b_scale=None, *, int gather_dim=0, int gather_index=0, \
             bool gather_output=True, int comm_turn=0, ScalarType? out_dtype=None) \
             -> (Tensor, Tensor)",
    takes_out: true,
    results: |args| {
        let (dense, (gathered, dim)) = (Dense::new(args), gathered_shape(args));
        smallvec![
            (dense::product_shape(args).gathered(dim), dense.out_dtype()),
            (gathered.if_wanted(args.bool("gather_output")), dense.a.dtype),
        ]
    },
    prepare,
    planner,
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[OUT].rows, operands[B], operands[OUT]),
        communication: all_gather::problem(operands[A], operands[OUT].rows),
    }),
    sample: |sample| {
        let a = [sample.share("m", sample.m)?, sample.k];
        Ok(dense::sample(sample, a).with("gather_output", sample.gather_output))
    },
    ..Operator::USUAL
};

/// The problem with those matrices, which does not return the gathered rows.
pub fn problem(a: Matrix, b: Matrix, out: Matrix) -> Problem {
    Problem::new(&OPERATOR, &[(A, a), (B, b), (OUT, out)])
}

/// The shape of the gathered factor, and the dimension that is joined, in it and in the product.
fn gathered_shape(arguments: &Arguments) -> (Shape, i64) {
    let gathers_b = arguments.int("gather_index") == 1;
    let (name, dim) = if gathers_b { ("b", -1) } else { ("a", arguments.int("gather_dim")) };
    (Shape::of(arguments, name).gathered(dim), dim)
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let Context { arguments, ranks, .. } = *context;
    let (gather_index, gather_output) =
        (arguments.int("gather_index"), arguments.bool("gather_output"));
    require!(
        matches!(gather_index, 0 | 1),
        "gather_index is {gather_index}, but must be 0 to gather a, or 1 to gather b"
    );
    let dense @ Dense { a, .. } = Dense::new(arguments);
    dense.check(1, if gather_index == 1 { ranks } else { 1 })?;
    require!(
        gather_index == 0 || !dense.is_quantised(),
        "gather_index is 1, but must be 0 for a quantised b, which is never gathered"
    );
    let dim = checks::dim("gather_dim", arguments.int("gather_dim"), a, a.shape.len() - 1)?;
    checks::addressable(&context.evaluate(&gathered_shape(arguments).0), a.dtype)?;
    let [out, gathered] = context.results()?;

    let terms = format_args!(
        "{dense}, gather_dim={dim}, gather_index={gather_index}, gather_output={gather_output}"
    );
    // Columns of `b` are whole blocks of the result's columns already.
    let sharding = (gather_index == 0).then_some(Sharding { dim, ranks });
    let mut call = dense.call(&OPERATOR, terms, None, View::rows_of(&out, sharding));
    if gather_output {
        call.bind(GATHERED, View::rows_of(&gathered, sharding));
    }
    if gather_index == 1 {
        transpose(&mut call);
    }
    if let Some((_, own)) = call.problem.operands.find(A_SCALE) {
        let shape = Dims::from_slice(&[own.rows.saturating_mul(ranks), 1]);
        call.bind(GATHERED_SCALES, View::rows_of(&context.allocate(shape, DType::F32)?, None));
    }
    Ok(call)
}

/// Makes `a @ g` into `g^T @ a^T`, in which the gathered columns are rows of the left factor.
fn transpose(call: &mut Call) {
    let (operands, views) =
        (std::mem::take(&mut call.problem.operands), std::mem::take(&mut call.views));
    for ((operand, _), view) in operands.0.into_iter().zip(views) {
        let swaps = [(A, B), (B, A), (A_SCALE, B_SCALE), (B_SCALE, A_SCALE)];
        let swap = swaps.into_iter().find(|swap| swap.0 == operand);
        call.bind(swap.map_or(operand, |swap| swap.1), view.transposed());
    }
}
