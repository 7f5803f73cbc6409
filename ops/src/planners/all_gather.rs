//! `all_gather`: each rank broadcasts its input, a chunk at a time.

use crate::Operand;
use crate::builder::{Builder, Grid, Route};

pub fn plan(plan: &mut Builder) {
    let (x, out) = (plan.operand(Operand::A), plan.operand(Operand::Exchanged));
    let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast]).min(plan.profile.chunk_bytes);
    let grid = Grid::for_copies(x.block, limit_bytes / x.elem.size_bytes(), plan.profile.granule);
    let channel = plan.channel(Route::Broadcast, grid.largest(x.elem), grid.count());

    for (round, chunk) in grid.blocks().enumerate() {
        let place = |rank| out.part(chunk.down(rank * x.height()));
        plan.broadcast(channel, round, x.part(chunk));
        plan.copy(x.part(chunk), place(plan.rank));
        plan.collect(channel, round, place);
    }
}
