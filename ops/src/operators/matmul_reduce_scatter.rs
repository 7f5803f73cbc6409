//! `matmul_reduce_scatter`: a reduce-scatter whose tiles leave as soon as they have been multiplied.

use smallvec::smallvec;

use super::shared::dense::{self, A, B, Dense, OUT};
use super::shared::partials::Partials;
use super::{matmul, reduce_scatter};
use crate::builder::{Builder, Cut, Grid, Route};
use crate::call::{Call, Context, Halves, Operator, Problem, Refusal, checks};
use crate::ir::{Block, Matrix, Span};
use crate::tensor::{Sharding, View};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "matmul_reduce_scatter",
    schema: "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, Tensor? a_scale=None, \
             Tensor? b_scale=None, *, int scatter_dim=0, str reduce_op=\"sum\", int comm_turn=0, \
             ScalarType? out_dtype=None) -> Tensor",
    takes_out: true,
    results: |args| {
        let shape = dense::product_shape(args).scattered(args.int("scatter_dim"));
        smallvec![(shape, Dense::new(args).out_dtype())]
    },
    prepare,
    planner,
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[A].rows, operands[B], operands[OUT]),
        communication: reduce_scatter::problem(operands[A].rows, operands[OUT]),
    }),
    sample: |sample| {
        Ok(dense::sample(sample, [sample.share("m", sample.m)? * sample.ranks, sample.k]))
    },
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let Context { arguments, ranks, .. } = *context;
    let (dense, reduce_op) = (Dense::new(arguments), arguments.str("reduce_op"));
    dense.check(1, 1)?;
    let (a, reduction) = (dense.a, dense::reduction(reduce_op)?);
    let dim = checks::dim("scatter_dim", arguments.int("scatter_dim"), a, a.shape.len() - 1)?;
    checks::divisible("a", a, dim, " (scatter_dim)", ranks)?;
    let [out] = context.results()?;

    let terms = format_args!("{dense}, scatter_dim={dim}, reduce_op={reduce_op}");
    let sharding = Some(Sharding { dim, ranks });
    let mut call = dense.call(&OPERATOR, terms, sharding, View::rows_of(&out, None));
    call.problem.reduction = Some(reduction);
    Ok(call)
}

fn planner(plan: &mut Builder, problem: &Problem) {
    if plan.ranks() == 1 {
        return matmul::schedule(plan);
    }
    let partials = &dense::partials(plan, problem.reduction.unwrap_or_default());
    if let Some(strips) = stacked_strips(plan, partials) {
        return few_rows(plan, partials, strips);
    }
    let (rows, cols) = (partials.out.height(), partials.out.width());
    let batch_ranks = if plan.turns <= 1 { plan.profile.batch_rows / rows } else { 1 };
    let stacked = Block::sized(batch_ranks.min(plan.ranks()) * rows, cols);
    let strips = partials.grid(plan, stacked, &[Route::Unicast, Route::Local]);
    if batch_ranks > 1 && strips.rows.count == 1 {
        few_rows(plan, partials, strips);
    } else {
        reduce_scatter::schedule(plan, partials);
    }
}

/// Strips of columns that hold all ranks' rows, if the profile asks for those and they fit.
fn stacked_strips(plan: &Builder, partials: &Partials) -> Option<Grid> {
    let (profile, out) = (plan.profile, partials.out);
    if profile.stacked_rows == 0 || plan.turns > 1 || profile.shared_memory {
        return None;
    }
    let (col_bytes, tile_cols) = (out.height() * out.elem.size_bytes(), profile.max_tile[1]);
    // The strips themselves take no more room than a second channel would.
    let room_cols = plan.message_limit_bytes(&[Route::Unicast; 2]) / col_bytes;
    let best_cols = (profile.product_bytes / plan.ranks() / col_bytes).max(tile_cols);
    let rows = plan.ranks() * out.height();
    (room_cols >= tile_cols).then(|| Grid {
        rows: Cut::new(rows, rows, 1, 1),
        cols: Cut::new(out.width(), best_cols.min(room_cols), 1, tile_cols),
    })
}

/// Shards so short that reading the weight is the cost: several ranks' rows share one pass.
fn few_rows(plan: &mut Builder, partials: &Partials, strips: Grid) {
    let (shard_rows, batch) = (partials.out.height(), strips.largest(partials.out.elem));
    let batches: Vec<_> = plan.batches(batch.rows / shard_rows).rev().collect();
    let rounds = strips.count();
    let scratch = plan.channel(Route::Local, batch, rounds * batches.len());
    let channel = plan.deep_channel(Route::Unicast, Matrix { rows: shard_rows, ..batch }, rounds);

    for (round, cols) in strips.cols.pieces().enumerate() {
        let tile = Block { rows: Span::to(shard_rows), cols };
        for (index, ranks) in batches.iter().enumerate() {
            let rows = Span { start: ranks.start * shard_rows, len: ranks.len * shard_rows };
            let block = Block { rows, cols };
            let place =
                |plan: &mut Builder| plan.stage(scratch, round * batches.len() + index, block);
            let stacked = partials.produce(plan, block, place);
            let shard =
                |rank| stacked.part(tile.at_origin().down((rank - ranks.start) * shard_rows));
            let me = plan.rank;
            for peer in ranks.iter().filter(|&rank| rank != me) {
                plan.send(channel, round, peer, shard(peer));
            }
            // Our own batch is the last.
            if ranks.iter().contains(&me) {
                partials.finish(plan, channel, round, shard(me), tile);
            }
        }
    }
}
