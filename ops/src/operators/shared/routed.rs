//! The exchange that follows a routing: each pair of ranks moves rows of its own choice.
//!
//! A rank knows only its own routing. So a message's size depends on the profile and the row's
//! length alone, and each pair has as many rounds as its rows need. Every rank takes the rounds in
//! order, sending before it receives, which is what keeps them from waiting in a circle.

use crate::builder::{Builder, Cut, Route};
use crate::call::Problem;
use crate::ir::{Block, Matrix, Operand, Region, Role, RowMove, Span};

/// A count, and that many row numbers. A rank that has it sends or receives those rows, for which its
/// routing has one span of places in the list. A message then takes one step, however scattered.
pub const ROW_LIST: Operand = Operand::input("row_list", Role::HostTable);

/// Moves rows of `src` to rows of `dst`, as one of `exchanges` that share the rest of the bank.
pub fn exchange(plan: &mut Builder, problem: &Problem, src: Region, dst: Region, exchanges: usize) {
    let routing = problem.routing.as_ref().expect("the operator has a routing");
    if src.width() == 0 {
        return;
    }
    let limit_elems = plan.message_elems(&vec![Route::Unicast; exchanges], src);
    let strips = Cut::new(src.width(), limit_elems, 1, plan.profile.granule);
    let (rows, cols) = (limit_elems / strips.longest(), strips.longest());
    let messages_of = |lists: &[Vec<Span>]| lists.iter().map(|list| pack(list, rows)).collect();
    let (sends, receives): (Vec<_>, Vec<_>) =
        (messages_of(&routing.sends), messages_of(&routing.receives));
    let most_messages = sends.iter().chain(&receives).map(Vec::len).max().unwrap_or(0);
    let message = Matrix { rows, cols, elem: src.elem };
    let channel = plan.channel(Route::Unicast, message, most_messages * strips.count);

    let list = plan.optional(ROW_LIST);
    let rounds =
        (0..most_messages).flat_map(|index| strips.pieces().map(move |cols| (index, cols)));
    for (round, (index, cols)) in rounds.enumerate() {
        let whole_dst = dst;
        let (src, dst, me) = (src.cols(cols), dst.cols(cols), plan.rank);
        let size = |pieces: &[Piece]| Block::sized(pieces[pieces.len() - 1].slot.end(), cols.len);
        for peer in plan.peers() {
            let Some(pieces) = sends[peer].get(index) else { continue };
            if let Some(list) = list {
                let (rows, from) = listed(list, pieces[0].rows, src, src);
                plan.send_rows(channel, round, peer, RowMove { from, ..rows });
                continue;
            }
            let message = plan.outbox(channel, round, peer, size(pieces));
            pieces
                .iter()
                .for_each(|piece| plan.pack(src.rows(piece.rows), message.rows(piece.slot)));
            plan.send(channel, round, peer, message);
        }
        if let (Some(sent), Some(received)) = (sends[me].get(index), receives[me].get(index)) {
            for (from, to) in sent.iter().zip(received) {
                plan.copy(src.rows(from.rows), dst.rows(to.rows));
            }
        }
        for peer in plan.peers() {
            let Some(pieces) = receives[peer].get(index) else { continue };
            let message = plan.receive(channel, round, peer, size(pieces));
            if let Some(list) = list {
                let (rows, to) = listed(list, pieces[0].rows, message, dst);
                plan.move_rows(RowMove { to, ..rows }, whole_dst);
            } else {
                pieces
                    .iter()
                    .for_each(|piece| plan.copy(message.rows(piece.slot), dst.rows(piece.rows)));
            }
            plan.release(channel.lasting(receives[peer].len() * strips.count), round, peer);
        }
    }
}

/// A move of the rows at `places` in a [`ROW_LIST`], and the table of their numbers.
fn listed(list: Region, places: Span, src: Region, dst: Region) -> (RowMove, Option<Region>) {
    let (count, skipped, most_rows) = (list.cols(Span::to(1)), places.start, places.len);
    let usual_rows = most_rows;
    let rows = RowMove { src, from: None, to: None, count, skipped, most_rows, usual_rows, dst };
    (rows, Some(list.cols(places.shifted(1))))
}

/// Adjacent rows of an operand, and the rows of a message that carry them.
struct Piece {
    rows: Span,
    slot: Span,
}

/// Fills messages of `room_rows` with `spans`, in order.
fn pack(spans: &[Span], room_rows: usize) -> Vec<Vec<Piece>> {
    let (mut messages, mut filled_rows) = (Vec::new(), room_rows);
    for mut rest in spans.iter().copied() {
        while rest.len > 0 {
            if filled_rows == room_rows {
                messages.push(Vec::new());
                filled_rows = 0;
            }
            let len = rest.len.min(room_rows - filled_rows);
            let piece =
                Piece { rows: Span { len, ..rest }, slot: Span { start: filled_rows, len } };
            messages.last_mut().expect("one was started").push(piece);
            (rest, filled_rows) =
                (Span { start: rest.start + len, len: rest.len - len }, filled_rows + len);
        }
    }
    messages
}
