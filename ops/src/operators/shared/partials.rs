//! Sums over the ranks: what each contributes, and how the pieces travel and are combined.

use crate::builder::{Builder, Channel, Grid, Product, Route};
use crate::ir::{Block, Epilogue, Reduction, Region};

/// What a rank contributes.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a plan is made from just one")]
pub enum Term {
    Input(Region),
    Product(Product),
}

/// `out = reduction(every rank's term) + bias`, or this rank's share of that.
#[derive(Clone, Copy)]
pub struct Partials {
    pub term: Term,
    pub reduction: Reduction,
    pub bias: Option<Region>,
    pub out: Region,
}

impl Partials {
    /// Cuts `size` into the messages of a plan that opens channels with these routes.
    pub fn grid(&self, plan: &Builder, size: Block, routes: &[Route]) -> Grid {
        let (profile, elem_bytes) = (plan.profile, self.out.elem.size_bytes());
        let limit_elems =
            |best_bytes| plan.message_limit_bytes(routes).min(best_bytes) / elem_bytes;
        match self.term {
            Term::Product(_) => {
                let turn_bytes = profile.turn_bytes(size.elems() * elem_bytes);
                let limit_elems = limit_elems(profile.product_bytes.min(turn_bytes));
                Grid::for_products(size, limit_elems, plan.turns, profile)
            }
            Term::Input(_) => {
                Grid::for_copies(size, limit_elems(profile.chunk_bytes), profile.granule)
            }
        }
    }

    /// This rank's contribution to `block`. If it has to be computed, that happens in `place`.
    pub fn produce(
        &self,
        plan: &mut Builder,
        block: Block,
        place: impl FnOnce(&mut Builder) -> Region,
    ) -> Region {
        match self.term {
            Term::Input(x) => x.part(block),
            Term::Product(product) => {
                let dst = place(plan);
                plan.matmul(product.part(block), dst);
                dst
            }
        }
    }

    /// Sends each peer our contribution to its block, and returns the one to our own. That comes
    /// last, so that the others travel while it is computed.
    pub fn scatter(
        &self,
        plan: &mut Builder,
        channel: Channel,
        round: usize,
        block_of: impl Fn(usize) -> Block,
    ) -> Region {
        let produce_for = |plan: &mut Builder, rank| {
            let block = block_of(rank);
            self.produce(plan, block, |plan| plan.outbox(channel, round, rank, block))
        };
        for peer in plan.rotation().skip(1) {
            let partial = produce_for(plan, peer);
            plan.send(channel, round, peer, partial);
        }
        produce_for(plan, plan.rank)
    }

    /// Makes a tile of the result from `own` and the peers' messages of this round.
    pub fn finish(
        &self,
        plan: &mut Builder,
        channel: Channel,
        round: usize,
        own: Region,
        tile: Block,
    ) {
        self.combine(plan, channel, round, own, self.epilogue(tile), self.out.part(tile));
    }

    /// Combines `own` and the peers' messages of this round, in rank order.
    pub fn combine(
        &self,
        plan: &mut Builder,
        channel: Channel,
        round: usize,
        own: Region,
        epilogue: Epilogue,
        dst: Region,
    ) {
        let ranks = 0..plan.ranks();
        let part = |rank| match rank == plan.rank {
            true => own,
            false => plan.receive(channel, round, rank, own.block),
        };
        let parts: Vec<_> = ranks.map(part).collect();
        plan.reduce(&parts, self.reduction, epilogue, dst);
        plan.rotation().skip(1).for_each(|peer| plan.release(channel, round, peer));
    }

    /// What adds the bias to a tile of the result.
    pub fn epilogue(&self, tile: Block) -> Epilogue {
        Epilogue::adding(self.bias).part(tile)
    }
}
