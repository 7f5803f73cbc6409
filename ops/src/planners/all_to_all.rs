//! The all-to-all operators: every rank has a block of one size for every other.

use super::partials;
use crate::builder::{Builder, Cut, Grid, Route};
use crate::{Block, Operand, Region};

/// `all_to_all`: the arrivals are stacked.
pub fn plain(plan: &mut Builder) {
    let out = plan.operand(Operand::Exchanged);
    let shard_rows = out.height() / plan.ranks();
    exchange_rows(plan, usize::MAX, |rank, chunk| out.part(chunk.down(rank * shard_rows)));
}

/// `alltoall_matmul`: the arrivals lie side by side, and rows are multiplied once they are whole.
pub fn then_matmul(plan: &mut Builder) {
    let [a, b, out] = [Operand::A, Operand::B, Operand::Out].map(|operand| plan.operand(operand));
    let joined = plan.intermediate(Operand::Exchanged);
    let turn_rows = plan.turn_rows(a.rows(joined.block.rows));
    exchange_rows(plan, turn_rows, |rank, chunk| joined.part(chunk.right(rank * a.width())));
    let chunk_rows = plan.profile.chunk_rows.min(turn_rows);
    for rows in Cut::new(out.height(), chunk_rows, 1, plan.profile.granule).pieces() {
        let dst = out.rows(rows);
        plan.matmul(joined.rows(rows), b, plan.bias(dst.block), dst);
    }
}

/// `matmul_alltoall`: each tile is computed straight into its message, and our own comes last.
pub fn after_matmul(plan: &mut Builder) {
    let [a, b, out] = [Operand::A, Operand::B, Operand::Out].map(|operand| plan.operand(operand));
    let grid = partials::grid(plan, Block::sized(a.height(), out.width()), &[Route::Unicast]);
    let channel = plan.channel(Route::Unicast, grid.largest(out.elem), grid.count());
    for (round, tile) in grid.blocks().enumerate() {
        let place = |rank| out.part(tile.down(rank * a.height()));
        let multiply = |plan: &mut Builder, rank, dst| {
            let block = tile.right(rank * out.width());
            plan.matmul(a.rows(block.rows), b.cols(block.cols), plan.bias(block), dst);
        };
        for peer in plan.rotation().skip(1) {
            let message = plan.outbox(channel, round, peer, tile);
            multiply(plan, peer, message);
            plan.send(channel, round, peer, message);
        }
        let me = plan.rank;
        multiply(plan, me, place(me));
        plan.collect(channel, round, place);
    }
}

/// Sends row block `j` of the input to rank `j`, at most `turn_rows` at a time. `place` says where
/// a chunk from a rank goes.
fn exchange_rows(plan: &mut Builder, turn_rows: usize, place: impl Fn(usize, Block) -> Region) {
    let x = plan.operand(Operand::A);
    let shard = Block::sized(x.height() / plan.ranks(), x.width());
    let limit_elems =
        plan.message_elems(&[Route::Unicast], x).min(turn_rows.saturating_mul(x.width()));
    let grid = Grid::for_copies(shard, limit_elems, plan.profile.granule);
    let channel = plan.channel(Route::Unicast, grid.largest(x.elem), grid.count());
    for (round, chunk) in grid.blocks().enumerate() {
        let chunk_for = |rank| x.part(chunk.down(rank * shard.rows.len));
        for peer in plan.rotation().skip(1) {
            plan.send(channel, round, peer, chunk_for(peer));
        }
        plan.copy(chunk_for(plan.rank), place(plan.rank, chunk));
        plan.collect(channel, round, |peer| place(peer, chunk));
    }
}
