//! `all_gather`: each rank broadcasts its input, a chunk at a time.

use crate::builder::{Builder, Grid, Route};
use crate::{Operand, Region};

pub fn plan(plan: &mut Builder) {
    let (x, out) = (plan.operand(Operand::A), plan.operand(Operand::Exchanged));
    gather(plan, x, out, plan.message_limit_bytes(&[Route::Broadcast]));
}

/// Stacks every rank's `x` in `out`, in messages of at most `limit_bytes`.
pub fn gather(plan: &mut Builder, x: Region, out: Region, limit_bytes: usize) {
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
