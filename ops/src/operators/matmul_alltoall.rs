//! `matmul_alltoall`: column block `j` of the product goes to rank `j`, which stacks what arrives.

use smallvec::smallvec;

use super::shared::dense::{self, A, B, BIAS, Dense, OUT};
use super::shared::partials::{Partials, Term};
use super::{all_to_all, matmul};
use crate::builder::{Builder, Route};
use crate::call::{Call, Context, Halves, Operator, Problem, Refusal, checks};
use crate::ir::Block;
use crate::tensor::View;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "matmul_alltoall",
    schema: r#"(Tensor a, Tensor b, str group="", Tensor? bias=None) -> Tensor"#,
    results: |args| {
        smallvec![(dense::product_shape(args).gathered(0).scattered(-1), args.tensor("a").dtype)]
    },
    prepare,
    planner,
    normalise: dense::drop_bias,
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[A].rows, operands[B], operands[OUT]),
        communication: all_to_all::problem(operands[OUT]),
    }),
    sample: |sample| {
        sample.share("n", sample.n).map(|_| dense::sample(sample, [sample.m, sample.k]))
    },
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let dense @ Dense { a, b, bias, .. } = Dense::new(context.arguments);
    checks::float("a", a.dtype)?;
    dense.check(1, 1)?;
    checks::divisible("b", b, 1, "", context.ranks)?;
    let [out] = context.results()?;

    let (terms, out) = (format_args!("a={a}, b={b}"), View::rows_of(&out, None));
    let mut call = Dense { bias: None, ..dense }.call(&OPERATOR, terms, None, out);
    if let Some(bias) = bias {
        // It goes on before the exchange, so it has the product's shape and not the result's.
        call.bind(BIAS, View::repeated(bias, call.problem.operands[A].rows));
    }
    Ok(call)
}

/// Each tile is computed straight into its message, and our own comes last.
fn planner(plan: &mut Builder, problem: &Problem) {
    let (product, out) = (dense::biased_product(plan), plan.operand(OUT));
    let shard = Block::sized(product.a.height(), out.width());
    let term = Term::Product(product);
    let partials =
        Partials { term, reduction: problem.reduction.unwrap_or_default(), bias: None, out };
    let grid = partials.grid(plan, shard, &[Route::Unicast]);
    let channel = plan.deep_channel(Route::Unicast, grid.largest(out.elem), grid.count());
    for (round, tile) in grid.blocks().enumerate() {
        let place = |rank| out.part(tile.down(rank * shard.rows.len));
        let part_for = |rank| product.part(tile.right(rank * out.width()));
        for peer in plan.peers() {
            let message = plan.outbox(channel, round, peer, tile);
            plan.matmul(part_for(peer), message);
            plan.send(channel, round, peer, message);
        }
        plan.matmul(part_for(plan.rank), place(plan.rank));
        plan.collect(channel, round, place);
    }
}
