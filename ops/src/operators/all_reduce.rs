//! `all_reduce`. Every rank gets the same bits, because each element is either summed by one rank,
//! or summed by all from the same parts in the same order.

use std::collections::VecDeque;

use super::shared::collective::{self, OUT, X, first_col_dim};
use super::shared::partials::{Partials, Term};
use crate::builder::{Builder, Route};
use crate::call::{Call, Context, Operator, Problem, Refusal};
use crate::ir::{Access, Block, Epilogue, Matrix, Operand, Reduction, Region};
use crate::tensor::View;

/// The only operand of a call whose `out` is its `x`.
pub const IN_PLACE: Operand = Operand::rows("x", Access::InPlace);

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "all_reduce",
    schema: r#"(Tensor x, str group="", *, str reduce_op="sum") -> Tensor"#,
    takes_out: true,
    in_place: Some("x"),
    results: |args| collective::result(args, |x| x),
    prepare,
    planner: |plan, problem| {
        let [x, out] = [X, OUT].map(|x| plan.optional(IN_PLACE).unwrap_or_else(|| plan.operand(x)));
        let reduction = problem.reduction.unwrap_or_default();
        schedule(plan, &Partials { term: Term::Input(x), reduction, bias: None, out });
    },
    normalise: |own| own.operands = problem(own.operands.0[0].1).operands,
    sample: |sample| Ok(collective::sample(sample, sample.m)),
    ..Operator::USUAL
};

/// The problem in which each rank has `x`.
pub fn problem(x: Matrix) -> Problem {
    Problem::new(&OPERATOR, &[(X, x), (OUT, x)])
}

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (x, reduce_op) = (context.arguments.tensor("x"), context.arguments.str("reduce_op"));
    let reduction = collective::reduction(reduce_op, x.dtype)?;
    let [out] = context.results()?;

    let mut call = Call::new(&OPERATOR, x.device, format_args!("x={x}, reduce_op={reduce_op}"));
    call.problem.reduction = Some(reduction);
    let split = first_col_dim(&x.shape, 0);
    if context.arguments.optional_tensor("out").is_some_and(|out| out.is_same_view(x)) {
        call.bind(IN_PLACE, View::new(x, split, None));
    } else {
        call.bind(X, View::new(x, split, None));
        call.bind(OUT, View::new(&out, split, None));
    }
    Ok(call)
}

pub(super) fn schedule(plan: &mut Builder, partials: &Partials) {
    schedule_then(plan, partials, &mut |_, _| {});
}

/// What a planner does with each tile of the result, as soon as that is whole.
pub(super) type Then<'a> = &'a mut dyn FnMut(&mut Builder, Block);

pub(super) fn schedule_then(plan: &mut Builder, partials: &Partials, then: Then) {
    // Between two ranks one exchange moves no more data than two.
    let read_bytes = plan.ranks() * partials.out.size_bytes();
    // Two exchanges round the sum before its bias is added, and one does not.
    let may_choose = !plan.profile.batch_invariant || partials.bias.is_none();
    if plan.ranks() <= 2 || may_choose && read_bytes <= plan.profile.one_shot_bytes {
        one_shot(plan, partials, then);
    } else {
        two_shot(plan, partials, then);
    }
}

/// Every rank broadcasts each tile, and sums them all.
fn one_shot(plan: &mut Builder, partials: &Partials, then: Then) {
    let (largest, tiles) = partials.tapered_tiles(plan, partials.out.block, &[Route::Broadcast]);
    let channel = plan.deep_channel(Route::Broadcast, largest, tiles.len());
    for (round, tile) in tiles.into_iter().enumerate() {
        let own = partials.produce(plan, tile, |plan| plan.stage(channel, round, tile));
        plan.broadcast(channel, round, own);
        partials.finish(plan, channel, round, own, tile);
        then(plan, tile);
    }
}

/// Every rank owns a share of the result, and broadcasts each tile of it once it is summed.
fn two_shot(plan: &mut Builder, partials: &Partials, then: Then) {
    let (ranks, Region { block: Block { rows, cols }, elem, .. }) = (plan.ranks(), partials.out);
    // Sharing by rows means a pass over the weight for each share, which short ones do not repay.
    let by_rows =
        rows.len >= cols.len.min(ranks * plan.profile.chunk_rows) && plan.profile.stacked_rows == 0;
    let share = |rank| match by_rows {
        true => Block { rows: rows.piece(rank, ranks, 1), cols },
        false => Block { rows, cols: cols.piece(rank, ranks, 1) },
    };
    let grid = partials.grid(plan, share(0), &[Route::Unicast, Route::Broadcast]);
    let parts = plan.channel(Route::Unicast, grid.largest(elem), grid.count());
    let sums = plan.channel(Route::Broadcast, grid.largest(elem), grid.count());

    // With a lag, three rounds are under way at once, so that no link waits for a sum.
    let (lag, mut unsummed) = (usize::from(plan.profile.sends_ahead), VecDeque::new());
    let tile_of = |round, rank| grid.block(share(rank), round);
    for turn in 0..grid.count() + 2 * lag {
        if turn < grid.count() {
            partials.scatter(plan, parts, turn, |rank| tile_of(turn, rank));
            let me = plan.rank;
            unsummed.push_back(partials.produce_for(plan, parts, turn, me, tile_of(turn, me)));
        }
        if let Some(round) = turn.checked_sub(lag)
            && let Some(own) = unsummed.pop_front()
        {
            let sum = plan.stage(sums, round, own.block);
            partials.combine(plan, parts, round, own, Epilogue::default(), sum);
            plan.broadcast(sums, round, sum);
            store(plan, partials, sum, tile_of(round, plan.rank));
            then(plan, tile_of(round, plan.rank));
        }
        let Some(round) = turn.checked_sub(2 * lag) else { continue };
        for peer in plan.peers() {
            let sum = plan.receive(sums, round, peer, tile_of(round, peer));
            store(plan, partials, sum, tile_of(round, peer));
            plan.release(sums, round, peer);
            then(plan, tile_of(round, peer));
        }
    }
}

/// The bias goes on last, so that a rank's result never depends on another rank's bias.
fn store(plan: &mut Builder, partials: &Partials, sum: Region, tile: Block) {
    let dst = partials.out.part(tile);
    match partials.bias {
        None => plan.copy(sum, dst),
        Some(_) => plan.reduce(&[sum], Reduction::Sum, partials.epilogue(tile), dst),
    }
}
