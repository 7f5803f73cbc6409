//! `matmul_allreduce` and `all_reduce`. Every rank gets the same bits, because each element is
//! either summed by one rank, or summed by all from the same parts in the same order.

use std::collections::VecDeque;

use super::partials;
use crate::builder::{Builder, Route};
use crate::{Block, Operand, Region};

pub fn plan(plan: &mut Builder, divisor: usize) {
    let out = plan.operand(Operand::Out);
    // Between two ranks one exchange moves no more data than two.
    if plan.ranks() <= 2 || plan.ranks() * out.size_bytes() <= plan.profile.one_shot_bytes {
        one_shot(plan, out, divisor);
    } else {
        two_shot(plan, out, divisor);
    }
}

/// Every rank broadcasts each tile, and sums them all.
fn one_shot(plan: &mut Builder, out: Region, divisor: usize) {
    let grid = partials::grid(plan, out.block, &[Route::Broadcast]);
    let channel = plan.channel(Route::Broadcast, grid.largest(out.elem), grid.count());
    for (round, tile) in grid.blocks().enumerate() {
        let own = partials::produce(plan, tile, |plan| plan.stage(channel, round, tile));
        plan.broadcast(channel, round, own);
        partials::sum(plan, channel, round, own, divisor, plan.bias(tile), out.part(tile));
    }
}

/// Every rank owns a share of the result, and broadcasts each tile of it once it is summed.
fn two_shot(plan: &mut Builder, out: Region, divisor: usize) {
    let (ranks, Block { rows, cols }) = (plan.ranks(), out.block);
    // Sharing by rows means a pass over the weight for each share, which short ones do not repay.
    let by_rows = rows.len >= cols.len.min(ranks * plan.profile.chunk_rows);
    let share = |rank| match by_rows {
        true => Block { rows: rows.piece(rank, ranks, 1), cols },
        false => Block { rows, cols: cols.piece(rank, ranks, 1) },
    };
    let grid = partials::grid(plan, share(0), &[Route::Unicast, Route::Broadcast]);
    let parts = plan.channel(Route::Unicast, grid.largest(out.elem), grid.count());
    let sums = plan.channel(Route::Broadcast, grid.largest(out.elem), grid.count());

    // With a lag, three rounds are under way at once, so that no link waits for a sum.
    let (lag, mut unsummed) = (usize::from(plan.profile.sends_ahead), VecDeque::new());
    let tile_of = |round, rank| grid.block(share(rank), round);
    for turn in 0..grid.count() + 2 * lag {
        if turn < grid.count() {
            unsummed.push_back(partials::scatter(plan, parts, turn, |rank| tile_of(turn, rank)));
        }
        if let Some(round) = turn.checked_sub(lag)
            && let Some(own) = unsummed.pop_front()
        {
            let sum = plan.stage(sums, round, own.block);
            partials::sum(plan, parts, round, own, divisor, None, sum);
            plan.broadcast(sums, round, sum);
            finish(plan, sum, tile_of(round, plan.rank));
        }
        let Some(round) = turn.checked_sub(2 * lag) else { continue };
        for peer in plan.rotation().skip(1) {
            let sum = plan.receive(sums, round, peer, tile_of(round, peer));
            finish(plan, sum, tile_of(round, peer));
            plan.release(sums, round, peer);
        }
    }
}

/// The bias goes on last, so that a rank's result never depends on another rank's bias.
fn finish(plan: &mut Builder, sum: Region, tile: Block) {
    let dst = plan.operand(Operand::Out).part(tile);
    match plan.bias(tile) {
        None => plan.copy(sum, dst),
        bias => plan.reduce(&[sum], 1, bias, dst),
    }
}
