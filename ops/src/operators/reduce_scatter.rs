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
        let reduction = problem.reduction.unwrap_or_default();
        schedule(plan, &Partials { term, reduction, bias: None, out });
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

/// Our own part of a tile comes after the peers', so that those travel while it is computed.
pub(super) fn schedule(plan: &mut Builder, partials: &Partials) {
    let (out, me) = (partials.out, plan.rank);
    let (largest, tiles) = partials.growing_tiles(plan, out.block, &[Route::Unicast]);
    let channel = plan.deep_channel(Route::Unicast, largest, tiles.len());
    let (lead, block_of) =
        (plan.lead(channel), |round: usize, rank| tiles[round].down(rank * out.height()));
    for turn in 0..tiles.len() + lead {
        if turn < tiles.len() {
            partials.scatter(plan, channel, turn, |rank| block_of(turn, rank));
        }
        let Some(round) = turn.checked_sub(lead) else { continue };
        let own = partials.produce_for(plan, channel, round, me, block_of(round, me));
        partials.finish(plan, channel, round, own, tiles[round]);
    }
}
