//! A schedule for NPUs, in which each round's rows from all ranks are multiplied as one matrix.

use super::planner::{GATHERED_SCALES, store_gathered};
use crate::builder::{Builder, Cut, MatmulExpr, Route};
use crate::ir::{Block, Elem, Epilogue, Matrix, Reduction, Region, Span};
use crate::operators::shared::dense::{self, A, OUT};

/// What a row of a stacked round needs in its stages: the factor, the product and the scale.
fn stacked_row(plan: &Builder) -> [Matrix; 3] {
    let (a, out) = (plan.operand(A), plan.operand(OUT));
    // A bias is added before the one rounding.
    let elem = dense::biased_product(plan).addend.map_or(out.elem, |_| Elem::F32);
    [(a.width(), a.elem), (out.width(), elem), (1, Elem::F32)].map(|(cols, elem)| Matrix {
        rows: 1,
        cols,
        elem,
    })
}

/// Each rank's rows for each stacked round, if the profile asks for those and they fit.
pub fn cut(plan: &Builder) -> Option<Cut> {
    let wanted_rows = Some(plan.profile.stacked_rows / plan.ranks()).filter(|&rows| rows > 0)?;
    let [a, product, scale] = stacked_row(plan).map(Matrix::size_bytes);
    // Each of the four channels holds a row for each rank, and may pad its rows and its stages.
    let padding_bytes = 4 * plan.profile.stage_align_bytes;
    let row_bytes = 2 * a + product + scale + 3 * plan.profile.row_align_bytes;
    let room_bytes =
        (plan.message_limit_bytes(&[Route::Local]) / plan.ranks()).checked_sub(padding_bytes)?;
    let rows = wanted_rows.min(room_bytes / row_bytes);
    // Every round but the last is full, so that only one has a partly empty tile.
    (rows > 0).then(|| Cut::new(plan.operand(A).height(), rows, plan.turns, rows))
}

/// Rounds of a few rows from each rank, stacked into whole tiles. The first and the last round are
/// never hidden, and this way they can be far shorter than a tile from each rank.
pub fn rounds(plan: &mut Builder, cut: Cut) {
    let (a, out, ranks) = (plan.operand(A), plan.operand(OUT), plan.ranks());
    let row = stacked_row(plan);
    let channel =
        plan.channel(Route::Broadcast, Matrix { rows: cut.longest(), ..row[0] }, cut.count);
    let stacks = row.map(|row| {
        plan.channel(Route::Local, Matrix { rows: ranks * cut.longest(), ..row }, cut.count)
    });
    let (mut unsent, mut unstored) = (cut.pieces().enumerate(), None);
    let mut send_next = |plan: &mut Builder| {
        unsent.next().inspect(|&(round, rows)| plan.broadcast(channel, round, a.rows(rows)));
    };
    // Where a rank's rows are in a stack, and in the result.
    let places = |rows: Span, rank| {
        (Span { start: rank * rows.len, ..rows }, rows.shifted(rank * a.height()))
    };
    let store = |plan: &mut Builder, (rows, products): (Span, Region)| {
        for (stacked, own) in (0..ranks).map(|rank| places(rows, rank)) {
            match dense::biased_product(plan).addend.map(|bias| bias.rows(own)) {
                None => plan.copy(products.rows(stacked), out.rows(own)),
                bias => plan.reduce(
                    &[products.rows(stacked)],
                    Reduction::Sum,
                    Epilogue::adding(bias),
                    out.rows(own),
                ),
            }
        }
    };
    send_next(plan);
    for (round, rows) in cut.pieces().enumerate() {
        send_next(plan);
        let [factors, products, scales] = std::array::from_fn(|index| {
            plan.stage(stacks[index], round, Block::sized(ranks * rows.len, row[index].cols))
        });
        let all_scales = plan.optional(GATHERED_SCALES);
        for rank in plan.rotation() {
            let ((stacked, own), chunk) = (places(rows, rank), a.rows(rows));
            let is_peer = rank != plan.rank;
            let arrived =
                if is_peer { plan.receive(channel, round, rank, chunk.block) } else { chunk };
            store_gathered(plan, arrived, Block { rows: own, cols: a.block.cols });
            plan.copy(arrived, factors.rows(stacked));
            all_scales.inspect(|all| plan.copy(all.rows(own), scales.rows(stacked)));
            if is_peer {
                plan.release(channel, round, rank);
            }
        }
        let (b, row_scales) = (dense::biased_product(plan).b, all_scales.map(|_| scales));
        plan.matmul(MatmulExpr { a: factors, b, row_scales, addend: None }, products);
        // A round late, or the lanes that store would hold up the next round's arrivals.
        unstored.replace((rows, products)).inspect(|&earlier| store(plan, earlier));
    }
    unstored.inspect(|&last| store(plan, last));
}
