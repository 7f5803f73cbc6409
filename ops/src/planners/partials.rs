//! What each rank contributes to a sum: its product `a @ b`, or with no `b`, its input as it is.

use crate::builder::{Builder, Channel, Grid, Route};
use crate::{Block, Operand, Region};

/// Cuts `size` into the messages of a plan that opens channels with these routes.
pub fn grid(plan: &Builder, size: Block, routes: &[Route]) -> Grid {
    let profile = plan.profile;
    let elem_bytes = plan.operand(Operand::Out).elem.size_bytes();
    let limit_elems = |best_bytes| plan.message_limit_bytes(routes).min(best_bytes) / elem_bytes;
    match plan.optional(Operand::B) {
        Some(_) => Grid::for_products(
            size,
            limit_elems(profile.product_bytes.min(profile.turn_bytes(size.elems() * elem_bytes))),
            plan.problem.turns,
            profile,
        ),
        None => Grid::for_copies(size, limit_elems(profile.chunk_bytes), profile.granule),
    }
}

/// This rank's contribution to `block`. If it has to be computed, that happens in `place`.
pub fn produce(
    plan: &mut Builder,
    block: Block,
    place: impl FnOnce(&mut Builder) -> Region,
) -> Region {
    let a = plan.operand(Operand::A);
    let Some(b) = plan.optional(Operand::B) else { return a.part(block) };
    let dst = place(plan);
    plan.matmul(a.rows(block.rows), b.cols(block.cols), None, dst);
    dst
}

/// Sends each peer our contribution to its block, and returns the one to our own. That comes
/// last, so that the others travel while it is computed.
pub fn scatter(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    block_of: impl Fn(usize) -> Block,
) -> Region {
    let produce_for = |plan: &mut Builder, rank| {
        produce(plan, block_of(rank), |plan| plan.outbox(channel, round, rank, block_of(rank)))
    };
    for peer in plan.rotation().skip(1) {
        let partial = produce_for(plan, peer);
        plan.send(channel, round, peer, partial);
    }
    produce_for(plan, plan.rank)
}

/// Sums `own` and the peers' messages of this round, in rank order.
pub fn sum(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    own: Region,
    divisor: usize,
    bias: Option<Region>,
    dst: Region,
) {
    let ranks = 0..plan.ranks();
    let part = |rank| match rank == plan.rank {
        true => own,
        false => plan.receive(channel, round, rank, own.block),
    };
    let parts: Vec<_> = ranks.map(part).collect();
    plan.reduce(&parts, divisor, bias, dst);
    plan.rotation().skip(1).for_each(|peer| plan.release(channel, round, peer));
}
