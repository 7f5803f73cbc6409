//! `matmul_allreduce`: an all-reduce whose tiles leave as soon as they have been multiplied.

use smallvec::smallvec;

use super::shared::dense::{self, B, Dense, OUT};
use super::{all_reduce, matmul};
use crate::call::{Call, Context, Halves, Operator, Problem, Refusal};
use crate::tensor::View;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "matmul_allreduce",
    schema: "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, Tensor? a_scale=None, \
             Tensor? b_scale=None, *, str reduce_op=\"sum\", int comm_turn=0, \
             ScalarType? out_dtype=None) -> Tensor",
    takes_out: true,
    results: |args| smallvec![(dense::product_shape(args), Dense::new(args).out_dtype())],
    prepare,
    planner: |plan, problem| match plan.ranks() {
        1 => matmul::schedule(plan),
        _ => all_reduce::schedule(
            plan,
            &dense::partials(plan, problem.reduction.unwrap_or_default()),
        ),
    },
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[OUT].rows, operands[B], operands[OUT]),
        communication: all_reduce::problem(operands[OUT]),
    }),
    sample: |sample| Ok(dense::sample(sample, [sample.m, sample.k])),
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (dense, reduce_op) = (Dense::new(context.arguments), context.arguments.str("reduce_op"));
    dense.check(1, 1)?;
    let reduction = dense::reduction(reduce_op)?;
    let [out] = context.results()?;

    let terms = format_args!("{dense}, reduce_op={reduce_op}");
    let mut call = dense.call(&OPERATOR, terms, None, View::rows_of(&out, None));
    call.problem.reduction = Some(reduction);
    Ok(call)
}
