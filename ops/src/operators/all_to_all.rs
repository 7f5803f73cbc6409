//! `all_to_all`: row block `j` goes to rank `j`, which stacks what arrives.

use super::shared::collective::{self, OUT, X, first_col_dim};
use crate::builder::{Builder, Grid, Route};
use crate::call::checks::{self, require};
use crate::call::{Call, Context, Operator, Problem, Refusal};
use crate::ir::{Block, Matrix, Region};
use crate::tensor::{Sharding, View};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "all_to_all",
    schema: r#"(Tensor x, str group="") -> Tensor"#,
    takes_out: true,
    results: |args| collective::result(args, |x| x),
    prepare,
    planner: |plan, _| {
        let (x, out) = (plan.operand(X), plan.operand(OUT));
        let shard_rows = out.height() / plan.ranks();
        exchange(plan, x, usize::MAX, |rank, chunk| out.part(chunk.down(rank * shard_rows)));
    },
    sample: |sample| Ok(collective::sample(sample, sample.share("m", sample.m)? * sample.ranks)),
    ..Operator::USUAL
};

/// The problem in which each rank has `x`.
pub fn problem(x: Matrix) -> Problem {
    Problem::new(&OPERATOR, &[(X, x), (OUT, x)])
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (x, ranks) = (context.arguments.tensor("x"), context.ranks);
    require!(!x.shape.is_empty(), "x is a scalar, but must have a dimension to split");
    checks::divisible("x", x, 0, "", ranks)?;
    let [out] = context.results()?;

    let mut call = Call::new(&OPERATOR, x.device, format_args!("x={x}"));
    let mut shard = x.shape.clone();
    shard[0] /= ranks;
    let (split, sharding) = (first_col_dim(&shard, 0), Some(Sharding { dim: 0, ranks }));
    call.bind(X, View::new(x, split, sharding));
    call.bind(OUT, View::new(&out, split, sharding));
    Ok(call)
}

/// Sends row block `j` of `x` to rank `j`, at most `turn_rows` at a time. `place` says where a chunk
/// from a rank goes.
pub(super) fn exchange(
    plan: &mut Builder,
    x: Region,
    turn_rows: usize,
    place: impl Fn(usize, Block) -> Region,
) {
    let shard = Block::sized(x.height() / plan.ranks(), x.width());
    let limit_elems =
        plan.message_elems(&[Route::Unicast], x).min(turn_rows.saturating_mul(x.width().max(1)));
    let grid = Grid::for_copies(shard, limit_elems, plan.profile.granule);
    let channel = plan.channel(Route::Unicast, grid.largest(x.elem), grid.count());
    for (round, chunk) in grid.blocks().enumerate() {
        let chunk_for = |rank| x.part(chunk.down(rank * shard.rows.len));
        for peer in plan.peers() {
            plan.send(channel, round, peer, chunk_for(peer));
        }
        plan.copy(chunk_for(plan.rank), place(plan.rank, chunk));
        plan.collect(channel, round, |peer| place(peer, chunk));
    }
}
