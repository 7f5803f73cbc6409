//! `alltoall_matmul`: row block `j` goes to rank `j`. The arrivals lie side by side, and rows are
//! multiplied once they are whole.

use smallvec::smallvec;

use super::shared::dense::{self, A, B, Dense, OUT};
use super::{all_to_all, matmul};
use crate::builder::{Builder, Cut, MatmulExpr};
use crate::call::{Arguments, Call, Context, Halves, Operator, Problem, Refusal, Shape, checks};
use crate::ir::{Access, Block, Operand};
use crate::tensor::View;

const JOINED: Operand = Operand::rows("joined", Access::Write);

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "alltoall_matmul",
    schema: "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, *, \
             bool exchange_output=True) -> (Tensor, Tensor)",
    results: |args| {
        let (joined, dtype) = (joined_shape(args), args.tensor("a").dtype);
        let out = dense::product_shape(args).scattered(0);
        smallvec![(out, dtype), (joined.if_wanted(args.bool("exchange_output")), dtype)]
    },
    prepare,
    planner,
    normalise: dense::drop_bias,
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[OUT].rows, operands[B], operands[OUT]),
        communication: all_to_all::problem(operands[A]),
    }),
    sample: |sample| {
        let a = [sample.ranks * sample.m, sample.share("k", sample.k)?];
        Ok(dense::sample(sample, a).with("exchange_output", sample.gather_output))
    },
    ..Operator::USUAL
};

fn joined_shape(arguments: &Arguments) -> Shape {
    Shape::of(arguments, "a").scattered(0).gathered(-1)
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let Context { arguments, ranks, .. } = *context;
    let (dense, is_wanted) = (Dense::new(arguments), arguments.bool("exchange_output"));
    let Dense { a, b, .. } = dense;
    checks::float("a", a.dtype)?;
    dense.check(ranks, 1)?;
    checks::divisible("a", a, 0, "", ranks)?;
    let [out, mut joined] = context.results()?;
    if !is_wanted {
        joined = context.allocate(context.evaluate(&joined_shape(arguments)), a.dtype)?;
    }

    let terms = format_args!("a={a}, b={b}, exchange_output={is_wanted}");
    let mut call = dense.call(&OPERATOR, terms, None, View::rows_of(&out, None));
    call.bind(JOINED, View::rows_of(&joined, None));
    Ok(call)
}

fn planner(plan: &mut Builder, _: &Problem) {
    let (a, joined, out) = (plan.operand(A), plan.intermediate(JOINED), plan.operand(OUT));
    // Each message costs a pass over the weight, so they are twice the least size.
    let turn_elems =
        2 * plan.turn_elems(a.rows(joined.block.rows), 2 * out.width()).min(usize::MAX / 2);
    let turn_rows = (turn_elems / a.width().max(1)).max(plan.profile.granule);
    let place = |rank, chunk: Block| joined.part(chunk.right(rank * a.width()));
    all_to_all::exchange(plan, a, turn_rows, place);
    let product = MatmulExpr { a: joined, ..dense::biased_product(plan) };
    let chunk_rows = plan.profile.chunk_rows.min(turn_rows);
    for rows in Cut::new(out.height(), chunk_rows, 1, plan.profile.granule).pieces() {
        plan.matmul(product.part(out.rows(rows).block), out.rows(rows));
    }
}
