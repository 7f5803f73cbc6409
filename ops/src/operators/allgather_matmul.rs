//! `allgather_matmul`: each rank broadcasts a chunk of rows, multiplies it while it travels, and
//! multiplies its peers' chunks as they arrive, straight from their stages.

use smallvec::smallvec;

use super::shared::dense::{self, A, A_SCALE, B, B_SCALE, Dense, OUT};
use super::{all_gather, matmul};
use crate::builder::{Builder, Channel, Cut, Grid, Product, Route};
use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Context, Halves, Operator, Problem, Refusal, Shape};
use crate::ir::{Access, Block, Elem, Matrix, Operand, Region, Span};
use crate::tensor::{DType, Dims, Sharding, View};

const GATHERED: Operand = Operand::rows("gathered", Access::Write);
const GATHERED_SCALES: Operand =
    Operand { name: "gathered_scales", access: Access::Write, ..A_SCALE };

/// How many rows share a pass over the weight when they have to be cut along K.
const LONG_ROWS: usize = 16;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "allgather_matmul",
    schema: "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, Tensor? a_scale=None, \
             Tensor? b_scale=None, *, int gather_dim=0, int gather_index=0, \
             bool gather_output=True, int comm_turn=0, ScalarType? out_dtype=None) \
             -> (Tensor, Tensor)",
    takes_out: true,
    results: |args| {
        let (dense, (gathered, dim)) = (Dense::new(args), gathered_shape(args));
        smallvec![
            (dense::product_shape(args).gathered(dim), dense.out_dtype()),
            (gathered.if_wanted(args.bool("gather_output")), dense.a.dtype),
        ]
    },
    prepare,
    planner,
    halves: Some(|Problem { operands, .. }| Halves {
        matmul: matmul::problem(operands[OUT].rows, operands[B], operands[OUT]),
        communication: all_gather::problem(operands[A], operands[OUT].rows),
    }),
    sample: |sample| {
        let a = [sample.share("m", sample.m)?, sample.k];
        Ok(dense::sample(sample, a).with("gather_output", sample.gather_output))
    },
    ..Operator::USUAL
};

/// The problem with those matrices, which does not return the gathered rows.
pub fn problem(a: Matrix, b: Matrix, out: Matrix) -> Problem {
    Problem::new(&OPERATOR, &[(A, a), (B, b), (OUT, out)])
}

/// The shape of the gathered factor, and the dimension that is joined, in it and in the product.
fn gathered_shape(arguments: &Arguments) -> (Shape, i64) {
    let gathers_b = arguments.int("gather_index") == 1;
    let (name, dim) = if gathers_b { ("b", -1) } else { ("a", arguments.int("gather_dim")) };
    (Shape::of(arguments, name).gathered(dim), dim)
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let Context { arguments, ranks, .. } = *context;
    let (gather_index, gather_output) =
        (arguments.int("gather_index"), arguments.bool("gather_output"));
    require!(
        matches!(gather_index, 0 | 1),
        "gather_index is {gather_index}, but must be 0 to gather a, or 1 to gather b"
    );
    let dense @ Dense { a, .. } = Dense::new(arguments);
    dense.check(1, if gather_index == 1 { ranks } else { 1 })?;
    let dim = checks::dim("gather_dim", arguments.int("gather_dim"), a, a.shape.len() - 1)?;
    checks::addressable(&context.evaluate(&gathered_shape(arguments).0), a.dtype)?;
    let [out, gathered] = context.results()?;

    let terms = format_args!(
        "{dense}, gather_dim={dim}, gather_index={gather_index}, gather_output={gather_output}"
    );
    // Columns of `b` are whole blocks of the result's columns already.
    let sharding = (gather_index == 0).then_some(Sharding { dim, ranks });
    let mut call = dense.call(&OPERATOR, terms, None, View::rows_of(&out, sharding));
    if gather_output {
        call.bind(GATHERED, View::rows_of(&gathered, sharding));
    }
    if gather_index == 1 {
        transpose(&mut call);
    }
    if let Some((_, own)) = call.problem.operands.find(A_SCALE) {
        let shape = Dims::from_slice(&[own.rows.saturating_mul(ranks), 1]);
        call.bind(GATHERED_SCALES, View::rows_of(&context.allocate(shape, DType::F32)?, None));
    }
    Ok(call)
}

/// Makes `a @ g` into `g^T @ a^T`, in which the gathered columns are rows of the left factor.
fn transpose(call: &mut Call) {
    let (operands, views) =
        (std::mem::take(&mut call.problem.operands), std::mem::take(&mut call.views));
    for ((operand, _), view) in operands.0.into_iter().zip(views) {
        let swaps = [(A, B), (B, A), (A_SCALE, B_SCALE), (B_SCALE, A_SCALE)];
        let swap = swaps.into_iter().find(|swap| swap.0 == operand);
        call.bind(swap.map_or(operand, |swap| swap.1), view.transposed());
    }
}

fn planner(plan: &mut Builder, _: &Problem) {
    if let Some(scales) = plan.optional(A_SCALE) {
        // They are few, so they go ahead of their rows, and leave those most of the bank.
        let gathered = plan.intermediate(GATHERED_SCALES);
        all_gather::gather(
            plan,
            scales,
            gathered,
            plan.message_limit_bytes(&[Route::Broadcast; 4]),
        );
    }
    if plan.operand(OUT).width() == 0 && plan.optional(GATHERED).is_none() {
        return;
    }
    let (a, profile) = (plan.operand(A), plan.profile);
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
    let cut = Cut::new(a.height(), chunk_rows, plan.turns, profile.granule);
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
        for_each_chunk(plan, channel, round, a.rows(rows).block, true, |plan, rank, arrived| {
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
        (cut.pieces().collect(), plan.turn_rows(plan.operand(A)));
    while let Some(last) = messages.pop_if(|last| last.len / 2 >= least_rows && plan.turns == 0) {
        messages.extend([0, 1].map(|half| last.piece(half, 2, plan.profile.granule)));
    }
    messages
}

/// Shards so short that reading the weight is the cost: several ranks' rows share one pass.
fn few_rows(plan: &mut Builder, channel: Channel, batch_ranks: usize) {
    let a = plan.operand(A);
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
        store_gathered(plan, stacked, Block { rows, cols: a.block.cols });
        multiply(plan, stacked, rows);
    }
}

/// Rows too long for a stage travel in pieces, whose products add up in fp32 scratch space.
fn long_rows(plan: &mut Builder, limit_bytes: usize) {
    let [a, b, out] = [A, B, OUT].map(|operand| plan.operand(operand));
    let (ranks, granule) = (plan.ranks(), plan.profile.granule);
    let room_sums = limit_bytes / Elem::F32.size_bytes() / ranks;
    let rows = Cut::new(a.height(), LONG_ROWS.min(room_sums), plan.turns, 1);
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
            for_each_chunk(
                plan,
                channel,
                round,
                chunk,
                tile.cols.start == 0,
                |plan, rank, arrived| {
                    let place = tile.down(rank * a.height());
                    let own = |sums: Region| sums.part(tile.at_origin().down(rank * tile.rows.len));
                    let whole = product(plan, arrived, place);
                    let (b, addend) = (whole.b.rows(depth), earlier.map(own).or(whole.addend));
                    plan.matmul(Product { b, addend, ..whole }, sums.map_or(out.part(place), own));
                },
            );
            (earlier, round) = (sums, round + 1);
        }
    }
}

/// Hands every rank's chunk of `a` to `consume`, starting with our own.
fn for_each_chunk(
    plan: &mut Builder,
    channel: Channel,
    round: usize,
    chunk: Block,
    first_time: bool,
    consume: impl Fn(&mut Builder, usize, Region),
) {
    let a = plan.operand(A);
    for rank in plan.rotation() {
        let own = rank == plan.rank;
        let arrived = if own { a.part(chunk) } else { plan.receive(channel, round, rank, chunk) };
        if first_time {
            store_gathered(plan, arrived, chunk.down(rank * a.height()));
        }
        consume(plan, rank, arrived);
        if !own {
            plan.release(channel, round, rank);
        }
    }
}

/// Copies gathered rows to the second output, if the caller wants it.
fn store_gathered(plan: &mut Builder, arrived: Region, place: Block) {
    if let Some(gathered) = plan.optional(GATHERED) {
        plan.copy(arrived, gathered.part(place));
    }
}

fn multiply(plan: &mut Builder, arrived: Region, rows: Span) {
    let dst = plan.operand(OUT).rows(rows);
    plan.matmul(product(plan, arrived, dst.block), dst);
}

/// What computes `place` in the result, from its gathered rows.
fn product(plan: &Builder, arrived: Region, place: Block) -> Product {
    let own = dense::biased_product(plan);
    Product {
        a: arrived,
        b: own.b.cols(place.cols),
        row_scales: plan.optional(GATHERED_SCALES).map(|all| all.rows(place.rows)),
        addend: own.addend.map(|bias| bias.part(place)),
    }
}
