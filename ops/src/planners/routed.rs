//! The operators that follow a [`Routing`]: each pair of ranks exchanges rows of its own choice.
//!
//! A rank knows only its own routing. So a message's size depends on the profile and the row's
//! length alone, and each pair has as many rounds as its rows need. Every rank takes the rounds in
//! order, sending before it receives, which is what keeps them from waiting in a circle.

use crate::builder::{Builder, Cut, Route};
use crate::{Block, Matrix, Operand, Region, Routing, Span};

/// `alltoallv_grouped_matmul`: an expert starts once its rows are there from all ranks, so that
/// its weight is read once.
pub fn then_experts(plan: &mut Builder, routing: &Routing) {
    let arrivals = plan.intermediate(Operand::Exchanged);
    exchange(plan, routing, plan.operand(Operand::A), arrivals, 1);
    experts(plan, routing, arrivals, plan.operand(Operand::Out));
}

/// `grouped_matmul_alltoallv`: products travel while later experts are at work.
pub fn after_experts(plan: &mut Builder, routing: &Routing) {
    let products = plan.intermediate(Operand::Exchanged);
    experts(plan, routing, plan.operand(Operand::A), products);
    exchange(plan, routing, products, plan.operand(Operand::Out), 1);
}

/// `kv_shuffle`: a row is one block of a cache.
pub fn shuffle(plan: &mut Builder, routing: &Routing) {
    let caches = [Operand::Keys, Operand::Values].map(|operand| plan.operand(operand));
    for (done, cache) in caches.into_iter().enumerate() {
        exchange(plan, routing, cache, cache, caches.len() - done);
    }
}

fn experts(plan: &mut Builder, routing: &Routing, src: Region, dst: Region) {
    let (weights, depth) = (plan.operand(Operand::B), src.width());
    for (expert, &rows) in routing.experts.iter().enumerate().filter(|(_, rows)| rows.len > 0) {
        let weight = weights.rows(Span { start: expert * depth, len: depth });
        plan.matmul(src.rows(rows), weight, None, dst.rows(rows));
    }
}

/// Moves rows of `src` to rows of `dst`, as one of `exchanges` that share the rest of the bank.
fn exchange(plan: &mut Builder, routing: &Routing, src: Region, dst: Region, exchanges: usize) {
    if src.width() == 0 {
        return;
    }
    let limit_elems = plan.message_elems(&vec![Route::Unicast; exchanges], src);
    let strips = Cut::new(src.width(), limit_elems, 1, plan.profile.granule);
    let (rows, cols) = (limit_elems / strips.longest(), strips.longest());
    let loads_of = |lists: &[Vec<Span>]| lists.iter().map(|list| loads(list, rows)).collect();
    let (sends, receives): (Vec<_>, Vec<_>) =
        (loads_of(&routing.sends), loads_of(&routing.receives));
    let most_loads = sends.iter().chain(&receives).map(Vec::len).max().unwrap_or(0);
    let message = Matrix { rows, cols, elem: src.elem };
    let channel = plan.channel(Route::Unicast, message, most_loads * strips.count);

    let rounds = (0..most_loads).flat_map(|index| strips.pieces().map(move |cols| (index, cols)));
    for (round, (index, cols)) in rounds.enumerate() {
        let (src, dst, me) = (src.cols(cols), dst.cols(cols), plan.rank);
        let size = |load: &[Piece]| Block::sized(load[load.len() - 1].slot.end(), cols.len);
        for peer in plan.rotation().skip(1) {
            let Some(load) = sends[peer].get(index) else { continue };
            let message = plan.outbox(channel, round, peer, size(load));
            load.iter().for_each(|piece| plan.pack(src.rows(piece.rows), message.rows(piece.slot)));
            plan.send(channel, round, peer, message);
        }
        if let (Some(sent), Some(received)) = (sends[me].get(index), receives[me].get(index)) {
            for (from, to) in sent.iter().zip(received) {
                plan.copy(src.rows(from.rows), dst.rows(to.rows));
            }
        }
        for peer in plan.rotation().skip(1) {
            let Some(load) = receives[peer].get(index) else { continue };
            let message = plan.receive(channel, round, peer, size(load));
            load.iter().for_each(|piece| plan.copy(message.rows(piece.slot), dst.rows(piece.rows)));
            plan.release(channel.lasting(receives[peer].len() * strips.count), round, peer);
        }
    }
}

/// Adjacent rows of an operand, and the rows of a message that carry them.
struct Piece {
    rows: Span,
    slot: Span,
}

/// Fills messages of `room_rows` with `spans`, in order.
fn loads(spans: &[Span], room_rows: usize) -> Vec<Vec<Piece>> {
    let (mut loads, mut filled_rows) = (Vec::new(), room_rows);
    for mut rest in spans.iter().copied() {
        while rest.len > 0 {
            if filled_rows == room_rows {
                loads.push(Vec::new());
                filled_rows = 0;
            }
            let len = rest.len.min(room_rows - filled_rows);
            let piece =
                Piece { rows: Span { len, ..rest }, slot: Span { start: filled_rows, len } };
            loads.last_mut().expect("one was started").push(piece);
            (rest, filled_rows) =
                (Span { start: rest.start + len, len: rest.len - len }, filled_rows + len);
        }
    }
    loads
}
