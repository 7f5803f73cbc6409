//! `matmul_reduce_scatter` and `reduce_scatter`: each tile goes to the rank that owns its rows as
//! soon as it is done, and that rank sums the tiles as they arrive.

use super::partials;
use crate::builder::{Builder, Channel, Route};
use crate::{Block, Matrix, Operand, Region, Span};

pub fn plan(plan: &mut Builder, divisor: usize) {
    let out = plan.operand(Operand::Out);
    let routes = [Route::Unicast, Route::Local];
    let batch_ranks = match plan.optional(Operand::B) {
        Some(_) if plan.problem.turns <= 1 => plan.profile.batch_rows / out.height(),
        _ => 1,
    };
    let stacked = Block::sized(batch_ranks.min(plan.ranks()) * out.height(), out.width());
    let batched = partials::grid(plan, stacked, &routes);
    if batch_ranks > 1 && batched.rows.count == 1 {
        return few_rows(plan, divisor, batched.largest(out.elem), batched.cols.pieces());
    }

    let grid = partials::grid(plan, out.block, &routes[..1]);
    let channel = plan.channel(Route::Unicast, grid.largest(out.elem), grid.count());
    for (round, tile) in grid.blocks().enumerate() {
        let own = partials::scatter(plan, channel, round, |rank| tile.down(rank * out.height()));
        finish(plan, channel, round, own, divisor, tile);
    }
}

/// Shards so short that reading the weight is the cost: several ranks' rows share one pass.
fn few_rows(
    plan: &mut Builder,
    divisor: usize,
    batch: Matrix,
    strips: impl Iterator<Item = Span> + Clone,
) {
    let shard_rows = plan.operand(Operand::Out).height();
    let batches: Vec<_> = plan.batches(batch.rows / shard_rows).rev().collect();
    let rounds = strips.clone().count();
    let channel = plan.channel(Route::Unicast, Matrix { rows: shard_rows, ..batch }, rounds);
    let scratch = plan.channel(Route::Local, batch, rounds * batches.len());

    for (round, cols) in strips.enumerate() {
        let tile = Block { rows: Span::to(shard_rows), cols };
        for (index, ranks) in batches.iter().enumerate() {
            let rows = Span { start: ranks.start * shard_rows, len: ranks.len * shard_rows };
            let block = Block { rows, cols };
            let place =
                |plan: &mut Builder| plan.stage(scratch, round * batches.len() + index, block);
            let stacked = partials::produce(plan, block, place);
            let shard =
                |rank| stacked.part(tile.at_origin().down((rank - ranks.start) * shard_rows));
            let me = plan.rank;
            for peer in ranks.iter().filter(|&rank| rank != me) {
                plan.send(channel, round, peer, shard(peer));
            }
            // Our own batch is the last.
            if ranks.iter().contains(&me) {
                finish(plan, channel, round, shard(me), divisor, tile);
            }
        }
    }
}

fn finish(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    own: Region,
    divisor: usize,
    tile: Block,
) {
    let dst = plan.operand(Operand::Out).part(tile);
    partials::sum(plan, channel, round, own, divisor, plan.bias(tile), dst);
}
