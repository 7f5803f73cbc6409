//! Sums over the ranks: what each contributes, and how the pieces travel and are combined.

use crate::builder::{Builder, Channel, Grid, MatmulExpr, Route};
use crate::ir::{Block, Epilogue, Matrix, Reduction, Region};

/// What a rank contributes.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a plan is made from just one")]
pub enum Term {
    Input(Region),
    Product(MatmulExpr),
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
    /// Cuts `size` into the messages of a plan that opens channels with these routes, each so small
    /// that little is lost if nothing hides it.
    pub fn grid(&self, plan: &Builder, size: Block, routes: &[Route]) -> Grid {
        self.grid_within(plan, size, routes, self.turn_elems(plan, size))
    }

    /// The same with messages as large as is best for the cores, but the first, which is halved again
    /// and again so that the link starts early. Returns the largest message too.
    pub fn growing_tiles(
        &self,
        plan: &Builder,
        size: Block,
        routes: &[Route],
    ) -> (Matrix, Vec<Block>) {
        let grid = self.grid_within(plan, size, routes, usize::MAX);
        let mut tiles: Vec<_> = grid.blocks().collect();
        tiles.splice(..1, halved(plan, tiles[0], self.turn_elems(plan, size)));
        (grid.largest(self.out.elem), tiles)
    }

    /// The small messages of [`Self::grid`], with the first and the last smaller still if there are
    /// many: whichever of the link and the cores is the faster waits for one of them.
    pub fn tapered_tiles(
        &self,
        plan: &Builder,
        size: Block,
        routes: &[Route],
    ) -> (Matrix, Vec<Block>) {
        let grid = self.grid(plan, size, routes);
        let mut tiles: Vec<_> = grid.blocks().collect();
        let least_elems = self.turn_elems(plan, Block::sized(size.rows.len, size.cols.len / 4));
        if let [first, .., last] = tiles[..] {
            tiles.splice(..1, halved(plan, first, least_elems));
            tiles.splice(tiles.len() - 1.., halved(plan, last, least_elems).into_iter().rev());
        }
        (grid.largest(self.out.elem), tiles)
    }

    fn turn_elems(&self, plan: &Builder, size: Block) -> usize {
        let Term::Product(product) = self.term else { return usize::MAX };
        plan.turn_elems(Region { block: size, ..self.out }, 2 * product.a.width())
    }

    fn grid_within(
        &self,
        plan: &Builder,
        size: Block,
        routes: &[Route],
        most_elems: usize,
    ) -> Grid {
        let (profile, elem_bytes) = (plan.profile, self.out.elem.size_bytes());
        let limit_elems = |best_bytes| {
            (plan.message_limit_bytes(routes).min(best_bytes) / elem_bytes).min(most_elems)
        };
        match self.term {
            Term::Product(_) => {
                Grid::for_products(size, limit_elems(profile.product_bytes), plan.turns, profile)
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

    /// Sends each peer our contribution to its block.
    pub fn scatter(
        &self,
        plan: &mut Builder,
        channel: Channel,
        round: usize,
        block_of: impl Fn(usize) -> Block,
    ) {
        for peer in plan.peers() {
            let partial = self.produce_for(plan, channel, round, peer, block_of(peer));
            plan.send(channel, round, peer, partial);
        }
    }

    /// Our contribution to the `block` that `rank` sums, in the best place for that.
    pub fn produce_for(
        &self,
        plan: &mut Builder,
        channel: Channel,
        round: usize,
        rank: usize,
        block: Block,
    ) -> Region {
        self.produce(plan, block, |plan| plan.outbox(channel, round, rank, block))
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
        plan.peers().for_each(|peer| plan.release(channel, round, peer));
    }

    /// What adds the bias to a tile of the result.
    pub fn epilogue(&self, tile: Block) -> Epilogue {
        Epilogue::adding(self.bias).part(tile)
    }
}

/// `tile` in pieces that double in size, from no less than `least_elems`.
fn halved(plan: &Builder, tile: Block, least_elems: usize) -> Vec<Block> {
    let (mut pieces, granule) = (vec![tile], plan.profile.granule);
    while let first @ Block { rows, cols } = pieces[0]
        && plan.turns == 0
        && plan.profile.least_turns > 1
        && first.elems() / 2 >= least_elems
        && rows.len.max(cols.len) > granule
    {
        let half = |index| match rows.len > cols.len {
            true => Block { rows: rows.piece(index, 2, granule), cols },
            false => Block { rows, cols: cols.piece(index, 2, granule) },
        };
        pieces.splice(..1, [0, 1].map(half));
    }
    pieces
}
