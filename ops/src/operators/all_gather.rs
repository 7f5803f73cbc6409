//! `all_gather`: each rank broadcasts its input, a chunk at a time.

use super::shared::collective::{self, OUT, X, first_col_dim};
use crate::builder::{Builder, Grid, Route};
use crate::call::{Call, Context, Operator, Problem, Refusal, checks};
use crate::ir::{Matrix, Region};
use crate::tensor::{Sharding, View};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "all_gather",
    schema: r#"(Tensor x, str group="", *, int gather_dim=0) -> Tensor"#,
    takes_out: true,
    results: |args| collective::result(args, |x| x.gathered(args.int("gather_dim"))),
    prepare,
    planner: |plan, _| {
        let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast]);
        gather(plan, plan.operand(X), plan.operand(OUT), limit_bytes);
    },
    sample: |sample| Ok(collective::sample(sample, sample.share("m", sample.m)?)),
    ..Operator::USUAL
};

/// The problem in which each rank has `x`, and gets `out_rows` rows.
pub fn problem(x: Matrix, out_rows: usize) -> Problem {
    Problem::new(&OPERATOR, &[(X, x), (OUT, Matrix { rows: out_rows, ..x })])
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (x, ranks) = (context.arguments.tensor("x"), context.ranks);
    let dim = checks::dim("gather_dim", context.arguments.int("gather_dim"), x, x.shape.len())?;
    let [out] = context.results()?;

    let mut call = Call::new(&OPERATOR, x.device, format_args!("x={x}, gather_dim={dim}"));
    let split = first_col_dim(&x.shape, dim);
    call.bind(X, View::new(x, split, None));
    call.bind(OUT, View::new(&out, split, Some(Sharding { dim, ranks })));
    Ok(call)
}

/// Stacks every rank's `x` in `out`, in messages of at most `limit_bytes`.
pub(super) fn gather(plan: &mut Builder, x: Region, out: Region, limit_bytes: usize) {
    let limit_bytes = limit_bytes.min(plan.profile.chunk_bytes);
    let grid = Grid::for_copies(x.block, limit_bytes / x.elem.size_bytes(), plan.profile.granule);
    let channel = plan.channel(Route::Broadcast, grid.largest(x.elem), grid.count());

    for (round, chunk) in grid.blocks().enumerate() {
        let place = |rank| out.part(chunk.down(rank * x.height()));
        plan.broadcast(channel, round, x.part(chunk));
        plan.copy(x.part(chunk), place(plan.rank));
        plan.collect(channel, round, place);
    }
}
