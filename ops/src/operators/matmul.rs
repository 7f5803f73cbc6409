//! `_matmul`: a product that involves no other rank, for backward passes and layers.

use smallvec::smallvec;

use super::shared::dense::{self, A, B, Dense, OUT};
use crate::builder::Builder;
use crate::call::{Call, Context, Operator, Problem, Refusal};
use crate::ir::Matrix;
use crate::tensor::View;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "_matmul",
    schema: "(Tensor a, Tensor b, Tensor? bias=None, Tensor? b_scale=None, *, \
             ScalarType? out_dtype=None) -> Tensor",
    results: |args| smallvec![(dense::product_shape(args), Dense::new(args).out_dtype())],
    prepare,
    planner: |plan, _| schedule(plan),
    sample: |sample| Ok(dense::sample(sample, [sample.m, sample.k])),
    ..Operator::USUAL
};

/// The problem of multiplying `rows` rows by `b`, with a result of `out`'s type.
pub fn problem(rows: usize, b: Matrix, out: Matrix) -> Problem {
    let (a, out) = (Matrix { rows, cols: b.rows, ..b }, Matrix { rows, cols: b.cols, ..out });
    Problem::new(&OPERATOR, &[(A, a), (B, b), (OUT, out)])
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let dense = Dense::new(context.arguments);
    dense.check(1, 1)?;
    let [out] = context.results()?;
    Ok(dense.call(&OPERATOR, format_args!("{dense}"), None, View::rows_of(&out, None)))
}

pub(super) fn schedule(plan: &mut Builder) {
    plan.matmul(dense::biased_product(plan), plan.operand(OUT));
}
