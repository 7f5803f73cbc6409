//! `reduce_scatter`: each tile goes to the rank that owns its rows, which sums the tiles as they
//! arrive.

use super::shared::collective::{self, OUT, X, first_col_dim};
use super::shared::partials::{Partials, Term};
use crate::builder::{Builder, Route};
use crate::call::{Call, Context, Operator, Problem, Refusal, checks};
use crate::ir::Matrix;
use crate::tensor::{Sharding, View};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "reduce_scatter",
    schema: r#"(Tensor x, str group="", *, int scatter_dim=0, str reduce_op="sum") -> Tensor"#,
    takes_out: true,
    results: |args| collective::result(args, |x| x.scattered(args.int("scatter_dim"))),
    prepare,
    planner: |plan, problem| {
        let (term, out) = (Term::Input(plan.operand(X)), plan.operand(OUT));
        schedule(
            plan,
            &Partials { term, reduction: problem.reduction.unwrap_or_default(), bias: None, out },
        );
    },
    sample: |sample| Ok(collective::sample(sample, sample.share("m", sample.m)? * sample.ranks)),
    ..Operator::USUAL
};

/// The problem in which each rank has `x_rows` rows, and gets `out`.
pub fn problem(x_rows: usize, out: Matrix) -> Problem {
    Problem::new(&OPERATOR, &[(X, Matrix { rows: x_rows, ..out }), (OUT, out)])
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let Context { arguments, ranks, .. } = *context;
    let (x, reduce_op) = (arguments.tensor("x"), arguments.str("reduce_op"));
    let reduction = collective::reduction(reduce_op, x.dtype)?;
    let dim = checks::dim("scatter_dim", arguments.int("scatter_dim"), x, x.shape.len())?;
    checks::divisible("x", x, dim, " (scatter_dim)", ranks)?;
    let [out] = context.results()?;

    let terms = format_args!("x={x}, scatter_dim={dim}, reduce_op={reduce_op}");
    let mut call = Call::new(&OPERATOR, x.device, terms);
    call.problem.reduction = Some(reduction);
    let split = first_col_dim(&out.shape, dim);
    call.bind(X, View::new(x, split, Some(Sharding { dim, ranks })));
    call.bind(OUT, View::new(&out, split, None));
    Ok(call)
}

pub(super) fn schedule(plan: &mut Builder, partials: &Partials) {
    let out = partials.out;
    let grid = partials.grid(plan, out.block, &[Route::Unicast]);
    let channel = plan.channel(Route::Unicast, grid.largest(out.elem), grid.count());
    for (round, tile) in grid.blocks().enumerate() {
        let own = partials.scatter(plan, channel, round, |rank| tile.down(rank * out.height()));
        partials.finish(plan, channel, round, own, tile);
    }
}
