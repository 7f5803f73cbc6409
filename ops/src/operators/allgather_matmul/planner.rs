//! Each rank broadcasts its rows in chunks, multiplies them while they travel, and multiplies its
//! peers' chunks as they arrive, straight from their stages.

use super::stacked;
use crate::builder::{Builder, Channel, Cut, Grid, MatmulExpr, Route};
use crate::call::Problem;
use crate::call::plan_size::LONG_ROWS;
use crate::ir::{Access, Block, Elem, Matrix, Operand, Region, Span};
use crate::operators::all_gather;
use crate::operators::shared::dense::{self, A, A_SCALE, OUT};

pub const GATHERED: Operand = Operand::rows("gathered", Access::Write);
pub const GATHERED_SCALES: Operand =
    Operand { name: "gathered_scales", access: Access::Write, ..A_SCALE };

/// A cut between rows costs a pass over the weight, and a cut along K one over the fp32 sums. The
/// second is cheaper where K is this many times the rows.
const DEPTH_PER_ROW: usize = 64;
/// A slice of K with fewer granules spends more on its sums than it hides.
const LEAST_DEPTH_GRANULES: usize = 16;
/// Matmul kernels work on this many rows at a time.
const ROW_GRANULE: usize = 16;

pub fn planner(plan: &mut Builder, _: &Problem) {
    if let Some(scales) = plan.optional(A_SCALE) {
        // They are few, so they go ahead of their rows, and leave those most of the bank.
        let gathered = plan.intermediate(GATHERED_SCALES);
        let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast; 4]);
        all_gather::gather(plan, scales, gathered, limit_bytes);
    }
    if plan.operand(OUT).width() == 0 && plan.optional(GATHERED).is_none() {
        return;
    }
    if let Some(cut) = stacked::cut(plan) {
        return stacked::rounds(plan, cut);
    }
    let (a, profile) = (plan.operand(A), plan.profile);
    let row_bytes = (a.width() * a.elem.size_bytes()).max(1);
    let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast, Route::Local]);
    let room_rows = limit_bytes / row_bytes;
    if room_rows == 0 {
        return long_rows(plan, limit_bytes);
    }
    // Only short shards, and chunks that are cut along K, need the scratch space.
    let most_rows = match a.height() > room_rows && !can_cut_depth(plan) {
        true => plan.message_limit_bytes(&[Route::Broadcast]) / row_bytes,
        false => room_rows,
    };
    let chunk_rows = profile.chunk_rows.max(profile.chunk_bytes / row_bytes);
    let cut = Cut::new(a.height(), chunk_rows.min(most_rows), plan.turns, profile.granule);
    let batch_ranks = (profile.batch_rows.min(room_rows) / a.height()).min(plan.ranks());
    // With one peer, a second pass over the weight costs less than slices of K for both ranks' rows.
    let is_own_first = plan.ranks() == 2 && can_cut_depth(plan) && a.height() >= 2 * ROW_GRANULE;
    if cut.count == 1 && batch_ranks > 1 && !is_own_first {
        return few_rows(plan, batch_ranks);
    }
    // A thread that also sends must come up between chunks, or the link would run dry.
    let own = match (profile.sends_ahead, profile.async_puts) {
        (false, _) => cut,
        (true, true) => Cut::new(a.height(), chunk_rows, plan.turns, profile.granule),
        (true, false) => Cut::new(a.height(), a.height(), 1, 1),
    };
    many_rows(plan, &tapered(plan, cut, limit_bytes * profile.depth / 2), own);
}

/// Sends `messages`, and multiplies this rank's own rows in the pieces of `own`, as far ahead of its
/// peers' as the channel allows.
fn many_rows(plan: &mut Builder, messages: &[Block], own: Cut) {
    let (a, out, last) = (plan.operand(A), plan.operand(OUT), messages[messages.len() - 1]);
    let peers = plan.ranks() - 1;
    let mut sums = SliceSums::new(plan, peers * last.rows.len, out.width(), last.cols.start > 0);
    let rows = messages.iter().map(|message| message.rows.len).max().unwrap_or(0);
    let largest = Matrix { rows, cols: a.width(), elem: a.elem };
    let channel = plan.deep_channel(Route::Broadcast, largest, messages.len());
    let (lead, mut own) = (plan.lead(channel), own.pieces());
    for turn in 0..messages.len() + lead {
        if let Some(&message) = messages.get(turn) {
            plan.broadcast(channel, turn, a.part(message));
        }
        if let Some(rows) = own.next() {
            let dst = out.rows(rows.shifted(plan.rank * a.height()));
            plan.matmul(product(plan, a.rows(rows), dst.block), dst);
        }
        let Some(round) = turn.checked_sub(lead) else { continue };
        let chunk = messages[round];
        sums.begin(plan, chunk.cols);
        for_each_arrival(plan, channel, round, chunk, true, |plan, rank, arrived| {
            if rank != plan.rank {
                let place = out.rows(chunk.rows.shifted(rank * a.height())).block;
                let slot = rank - usize::from(rank > plan.rank);
                sums.multiply(plan, arrived, place, slot * chunk.rows.len);
            }
        });
    }
}

/// The chunks, with the last one halved again and again, because nothing hides its matmul. A cut
/// along K needs sums, which have `room_bytes`.
fn tapered(plan: &Builder, cut: Cut, room_bytes: usize) -> Vec<Block> {
    let (a, out, peers) = (plan.operand(A), plan.operand(OUT), plan.ranks() - 1);
    let turn_elems = plan.turn_elems(a, 2 * peers * out.width());
    let mut messages: Vec<_> = cut.pieces().map(|rows| a.rows(rows).block).collect();
    while let Some(last) = messages.pop_if(|last| last.elems() / 2 >= turn_elems && plan.turns == 0)
    {
        let Block { rows, cols } = last;
        let sums_bytes = peers * rows.len * out.width() * Elem::F32.size_bytes();
        let cuts_depth = can_cut_depth(plan)
            && rows.len * DEPTH_PER_ROW <= a.width()
            && sums_bytes <= room_bytes;
        let halves = [0, 1].map(|half| match cuts_depth {
            true => Block { rows, cols: cols.piece(half, 2, plan.profile.granule) },
            false => Block { rows: rows.piece(half, 2, ROW_GRANULE), cols },
        });
        if halves[1].elems() == 0 {
            messages.push(last);
            break;
        }
        messages.extend(halves);
    }
    messages
}

/// Sums of int8 products are exact only while K is whole.
fn can_cut_depth(plan: &Builder) -> bool {
    plan.profile.least_turns > 1 && plan.profile.cube_adds && plan.operand(A).elem != Elem::I8
}

/// Shards so short that reading the weight is the cost: several ranks' rows share one pass. On a
/// slow link they travel in slices of K, each of which meets its own rows of the weight.
fn few_rows(plan: &mut Builder, batch_ranks: usize) {
    let (a, out) = (plan.operand(A), plan.operand(OUT));
    let room_bytes = plan.message_limit_bytes(&[Route::Broadcast, Route::Local, Route::Local]);
    let needed_bytes =
        (out.block.elems() * Elem::F32.size_bytes()).max(batch_ranks * a.size_bytes());
    let longest = match can_cut_depth(plan) && plan.turns == 0 && needed_bytes <= room_bytes {
        true => (plan.turn_elems(a, 2 * plan.ranks() * out.width()) / a.height())
            .max(LEAST_DEPTH_GRANULES * plan.profile.granule),
        false => a.width(),
    };
    let depths = Cut::new(a.width(), longest, 1, plan.profile.granule);
    let slice = Matrix { rows: a.height(), cols: depths.longest(), elem: a.elem };
    let batches: Vec<_> = plan.batches(batch_ranks).collect();
    let batch = Matrix { rows: batch_ranks * a.height(), ..slice };
    let scratch = plan.channel(Route::Local, batch, depths.count * batches.len());
    let mut sums = SliceSums::new(plan, out.height(), out.width(), depths.count > 1);
    let channel = plan.deep_channel(Route::Broadcast, slice, depths.count);

    for (round, depth) in depths.pieces().enumerate() {
        let own = a.cols(depth);
        plan.broadcast(channel, round, own);
        sums.begin(plan, depth);
        for (index, ranks) in batches.iter().enumerate() {
            let rows = Span { start: ranks.start * a.height(), len: ranks.len * a.height() };
            let place = Block { rows, cols: depth };
            let stacked = plan.stage(scratch, round * batches.len() + index, place);
            for rank in ranks.iter() {
                let shard = if rank == plan.rank {
                    own
                } else {
                    plan.receive(channel, round, rank, own.block)
                };
                let slot = own.block.at_origin().down((rank - ranks.start) * a.height());
                plan.copy(shard, stacked.part(slot));
            }
            store_gathered(plan, stacked, place);
            sums.multiply(plan, stacked, out.rows(rows).block, rows.start);
        }
        plan.peers().for_each(|peer| plan.release(channel, round, peer));
    }
}

/// Rows too long for a stage travel in slices of K, once for each strip of the result.
fn long_rows(plan: &mut Builder, limit_bytes: usize) {
    let (a, ranks, granule) = (plan.operand(A), plan.ranks(), plan.profile.granule);
    let room_sums = limit_bytes / Elem::F32.size_bytes() / ranks;
    let rows = Cut::new(a.height(), LONG_ROWS.min(room_sums), plan.turns, 1);
    let cols = Cut::new(plan.operand(OUT).width(), room_sums / rows.longest(), 1, granule);
    let deepest = limit_bytes / a.elem.size_bytes() / rows.longest();
    // An NPU cannot unpack half of a byte of int4.
    let depths = Cut::new(a.width(), deepest, 1, if deepest < granule { 2 } else { granule });
    let tiles = Grid { rows, cols };
    let message = Grid { rows, cols: depths }.largest(a.elem);
    let channel = plan.channel(Route::Broadcast, message, tiles.count() * depths.count);
    let mut sums = SliceSums::new(plan, ranks * rows.longest(), cols.longest(), true);

    let rounds = tiles.blocks().flat_map(|tile| depths.pieces().map(move |depth| (tile, depth)));
    for (round, (tile, depth)) in rounds.enumerate() {
        let chunk = Block { rows: tile.rows, cols: depth };
        sums.begin(plan, depth);
        plan.broadcast(channel, round, a.part(chunk));
        for_each_arrival(
            plan,
            channel,
            round,
            chunk,
            tile.cols.start == 0,
            |plan, rank, arrived| {
                sums.multiply(plan, arrived, tile.down(rank * a.height()), rank * tile.rows.len);
            },
        );
    }
}

/// The fp32 sums of products that are made a slice of K at a time. Two stages take turns.
struct SliceSums {
    /// With the size of a stage. There is none if K is never cut.
    scratch: Option<(Channel, Block)>,
    slices: usize,
    depth: Span,
    /// What the present slice adds to, unless it is the first.
    earlier: Option<Region>,
    /// Where it leaves its sums, unless it is the last.
    later: Option<Region>,
}

impl SliceSums {
    fn new(plan: &mut Builder, rows: usize, cols: usize, is_needed: bool) -> Self {
        let all = Matrix { rows, cols, elem: Elem::F32 };
        let scratch = is_needed
            .then(|| (plan.channel(Route::Local, all, usize::MAX), Block::sized(rows, cols)));
        Self { scratch, slices: 0, depth: Span::to(0), earlier: None, later: None }
    }

    /// Moves on to the next slice.
    fn begin(&mut self, plan: &mut Builder, depth: Span) {
        let scratch = self.scratch.filter(|_| depth.end() < plan.operand(A).width());
        let later = scratch.map(|(channel, size)| plan.stage(channel, self.slices, size));
        self.slices += usize::from(later.is_some());
        (self.depth, self.earlier, self.later) = (depth, self.later, later);
    }

    /// Adds the slice's part of `place` in the result, whose sums start at `first_row` of a stage.
    fn multiply(&self, plan: &mut Builder, arrived: Region, place: Block, first_row: usize) {
        let own = |sums: Region| sums.part(place.at_origin().down(first_row));
        let whole = product(plan, arrived, place);
        let (b, addend) = (whole.b.rows(self.depth), self.earlier.map(own).or(whole.addend));
        let dst = self.later.map_or(plan.operand(OUT).part(place), own);
        plan.matmul(MatmulExpr { b, addend, ..whole }, dst);
    }
}

/// Hands every rank's chunk of `a` to `consume`, starting with our own.
fn for_each_arrival(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    chunk: Block,
    is_first_time: bool,
    consume: impl Fn(&mut Builder, usize, Region),
) {
    let a = plan.operand(A);
    for rank in plan.rotation() {
        let own = rank == plan.rank;
        let arrived = if own { a.part(chunk) } else { plan.receive(channel, round, rank, chunk) };
        if is_first_time {
            store_gathered(plan, arrived, chunk.down(rank * a.height()));
        }
        consume(plan, rank, arrived);
        if !own {
            plan.release(channel, round, rank);
        }
    }
}

/// Copies gathered rows to the second result, if the caller wants it.
pub fn store_gathered(plan: &mut Builder, arrived: Region, place: Block) {
    if let Some(gathered) = plan.optional(GATHERED) {
        plan.copy(arrived, gathered.part(place));
    }
}

/// What computes `place` in the result, from its gathered rows.
fn product(plan: &Builder, arrived: Region, place: Block) -> MatmulExpr {
    let own = dense::biased_product(plan);
    MatmulExpr {
        a: arrived,
        b: own.b.cols(place.cols),
        row_scales: plan.optional(GATHERED_SCALES).map(|all| all.rows(place.rows)),
        addend: own.addend.map(|bias| bias.part(place)),
    }
}
