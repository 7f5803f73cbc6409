//! `allgather_matmul`: each rank broadcasts a chunk of rows, multiplies it while it travels, and
//! multiplies its peers' chunks as they arrive, straight from their stages.

use shmem_cpu::Elem;

use super::all_gather;
use crate::builder::{Builder, Channel, Cut, Grid, Route};
use crate::{Block, Matrix, Operand, Region, Span};

/// How many rows share a pass over the weight when they have to be cut along K.
const LONG_ROWS: usize = 16;

pub fn plan(plan: &mut Builder) {
    if let Some(scales) = plan.optional(Operand::RowScales) {
        // They are few, so they go ahead of their rows, and leave those most of the bank.
        let gathered = plan.intermediate(Operand::ExchangedScales);
        all_gather::gather(
            plan,
            scales,
            gathered,
            plan.message_limit_bytes(&[Route::Broadcast; 4]),
        );
    }
    let (a, profile) = (plan.operand(Operand::A), plan.profile);
    let row_bytes = (a.width() * a.elem.size_bytes()).max(1);
    let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast, Route::Local]);
    let room_rows = limit_bytes / row_bytes;
    if room_rows == 0 {
        return long_rows(plan, limit_bytes);
    }
    // Only short shards need the scratch space.
    let most_rows = match a.height() > room_rows {
        true => plan.message_limit_bytes(&[Route::Broadcast]) / row_bytes,
        false => room_rows,
    };
    let chunk_rows = profile.chunk_rows.max(profile.chunk_bytes / row_bytes).min(most_rows);
    let cut = Cut::new(a.height(), chunk_rows, plan.problem.turns, profile.granule);
    let messages = tapered(plan, cut);
    let message = Matrix { rows: cut.longest(), cols: a.width(), elem: a.elem };
    let channel = plan.channel(Route::Broadcast, message, messages.len());
    let batch_ranks = (profile.batch_rows.min(room_rows) / a.height()).min(plan.ranks());
    if messages.len() == 1 && batch_ranks > 1 {
        return few_rows(plan, channel, batch_ranks);
    }

    // A thread that also sends must come up between chunks, or the link would run dry.
    let is_whole = profile.sends_ahead && !profile.async_puts;
    let own = if is_whole { Cut::new(a.height(), a.height(), 1, 1) } else { cut };
    let (mut own, mut unsent) = (own.pieces(), messages.iter().enumerate());
    let mut lead = |plan: &mut Builder| {
        unsent.next().inspect(|&(round, &rows)| plan.broadcast(channel, round, a.rows(rows)));
        if let Some(rows) = own.next() {
            multiply(plan, a.rows(rows), rows.shifted(plan.rank * a.height()));
        }
    };
    if profile.sends_ahead {
        lead(plan);
    }
    for (round, &rows) in messages.iter().enumerate() {
        lead(plan);
        take_in(plan, channel, round, a.rows(rows).block, true, |plan, rank, arrived| {
            if rank != plan.rank {
                multiply(plan, arrived, rows.shifted(rank * a.height()));
            }
        });
    }
}

/// The chunks, with the last one halved again and again. Nothing hides the last message's matmul,
/// so it should be short, but each message costs a pass over the weight.
fn tapered(plan: &Builder, cut: Cut) -> Vec<Span> {
    let (mut messages, least_rows): (Vec<_>, _) =
        (cut.pieces().collect(), plan.turn_rows(plan.operand(Operand::A)));
    while let Some(last) =
        messages.pop_if(|last| last.len / 2 >= least_rows && plan.problem.turns == 0)
    {
        messages.extend([0, 1].map(|half| last.piece(half, 2, plan.profile.granule)));
    }
    messages
}

/// Shards so short that reading the weight is the cost: several ranks' rows share one pass.
fn few_rows(plan: &mut Builder, channel: Channel, batch_ranks: usize) {
    let a = plan.operand(Operand::A);
    let batch = Matrix { rows: batch_ranks * a.height(), cols: a.width(), elem: a.elem };
    let scratch = plan.channel(Route::Local, batch, plan.ranks().div_ceil(batch_ranks));
    plan.broadcast(channel, 0, a);
    for (index, ranks) in plan.batches(batch_ranks).enumerate() {
        let rows = Span { start: ranks.start * a.height(), len: ranks.len * a.height() };
        let stacked = plan.stage(scratch, index, Block::sized(rows.len, a.width()));
        for rank in ranks.iter() {
            let shard = if rank == plan.rank { a } else { plan.receive(channel, 0, rank, a.block) };
            plan.copy(shard, stacked.part(a.block.down((rank - ranks.start) * a.height())));
        }
        keep(plan, stacked, Block { rows, cols: a.block.cols });
        multiply(plan, stacked, rows);
    }
}

/// Rows too long for a stage travel in pieces, whose products add up in fp32 scratch space.
fn long_rows(plan: &mut Builder, limit_bytes: usize) {
    let [a, b, out] = [Operand::A, Operand::B, Operand::Out].map(|operand| plan.operand(operand));
    let (ranks, granule) = (plan.ranks(), plan.profile.granule);
    let room_sums = limit_bytes / Elem::F32.size_bytes() / ranks;
    let rows = Cut::new(a.height(), LONG_ROWS.min(room_sums), plan.problem.turns, 1);
    let cols = Cut::new(b.width(), room_sums / rows.longest(), 1, granule);
    let depths =
        Cut::new(a.width(), limit_bytes / a.elem.size_bytes() / rows.longest(), 1, granule);
    let tiles = Grid { rows, cols };
    let rounds = tiles.count() * depths.count;
    let channel =
        plan.channel(Route::Broadcast, Grid { rows, cols: depths }.largest(a.elem), rounds);
    let all_sums = Matrix { rows: ranks * rows.longest(), cols: cols.longest(), elem: Elem::F32 };
    let scratch = plan.channel(Route::Local, all_sums, rounds);

    let mut round = 0;
    for tile in tiles.blocks() {
        let mut earlier: Option<Region> = None;
        for depth in depths.pieces() {
            let size = Block::sized(all_sums.rows, all_sums.cols);
            let sums = (depth.end() < a.width()).then(|| plan.stage(scratch, round, size));
            let chunk = Block { rows: tile.rows, cols: depth };
            plan.broadcast(channel, round, a.part(chunk));
            take_in(plan, channel, round, chunk, tile.cols.start == 0, |plan, rank, arrived| {
                let place = tile.down(rank * a.height());
                let own = |sums: Region| sums.part(tile.at_origin().down(rank * tile.rows.len));
                let addend = earlier.map(own).or(plan.bias(place));
                let weight = b.part(Block { rows: depth, cols: tile.cols });
                let (scales, dst) = (scales(plan, place.rows), sums.map_or(out.part(place), own));
                plan.matmul_scaled(arrived, scales, weight, addend, dst);
            });
            (earlier, round) = (sums, round + 1);
        }
    }
}

/// Hands every rank's chunk of `a` to `consume`, starting with our own.
fn take_in(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    chunk: Block,
    first_time: bool,
    consume: impl Fn(&mut Builder, usize, Region),
) {
    let a = plan.operand(Operand::A);
    for rank in plan.rotation() {
        let own = rank == plan.rank;
        let arrived = if own { a.part(chunk) } else { plan.receive(channel, round, rank, chunk) };
        if first_time {
            keep(plan, arrived, chunk.down(rank * a.height()));
        }
        consume(plan, rank, arrived);
        if !own {
            plan.release(channel, round, rank);
        }
    }
}

/// Copies gathered rows to the second output, if the caller wants it.
fn keep(plan: &mut Builder, arrived: Region, place: Block) {
    if let Some(gathered) = plan.optional(Operand::Exchanged) {
        plan.copy(arrived, gathered.part(place));
    }
}

fn multiply(plan: &mut Builder, arrived: Region, rows: Span) {
    let (b, dst) = (plan.operand(Operand::B), plan.operand(Operand::Out).rows(rows));
    plan.matmul_scaled(arrived, scales(plan, rows), b, plan.bias(dst.block), dst);
}

fn scales(plan: &Builder, gathered_rows: Span) -> Option<Region> {
    plan.optional(Operand::ExchangedScales).map(|all| all.rows(gathered_rows))
}
