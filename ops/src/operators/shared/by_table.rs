//! The exchanges of a top-k routing, whose steps take their rows from tables.
//!
//! A plan has as many messages as the fullest routing needs. One that a routing leaves empty costs
//! only its signals.

use super::top_k::{ARRIVALS, CHOICES, IDS, RETURNED, TABLES, WEIGHTS};
use crate::builder::{Builder, Channel, Cut, Grid, Route};
use crate::ir::Direction::{Incoming, Outgoing};
use crate::ir::{Block, Direction, Matrix, Region, RowMove, Span, Table, TableStep, Tables};

/// The ids take at most one part in this many of the bank.
const ID_SHARE: usize = 8;

/// A rank's tables, once a step has been planned that fills them.
#[derive(Clone, Copy)]
pub struct Sorted {
    layout: Tables,
    tables: Region,
    choices: Region,
}

/// How each list of one exchange is cut into messages.
#[derive(Clone, Copy)]
pub struct Messages {
    channel: Channel,
    rows: Cut,
    cols: Cut,
    layout: Tables,
}

impl Messages {
    /// Each message of a phase, with its round.
    fn of(self, phase: usize) -> impl Iterator<Item = (usize, Block)> {
        let grid = Grid { rows: self.rows, cols: self.cols };
        let share = self.layout.share(phase, false);
        share.into_iter().flat_map(move |share| (share * grid.count()..).zip(grid.blocks()))
    }
}

impl Sorted {
    /// Gives every rank all ids, and sorts them. This rank can take `room_rows`.
    pub fn new(plan: &mut Builder, layout: Tables, room_rows: usize) -> Self {
        let (choices, tables) = (plan.intermediate(CHOICES), plan.intermediate(TABLES));
        let of = |rank| choices.rows(Span { start: rank, len: 1 });
        let own = of(plan.rank);
        plan.fill_table(TableStep::Load { ids: plan.operand(IDS), room_rows, dst: own });

        let least_bytes = plan.profile.stage_align_bytes;
        let limit_bytes = plan.message_limit_bytes(&[Route::Broadcast; ID_SHARE]).max(least_bytes);
        let grid = Grid::for_copies(own.block, limit_bytes / own.elem.size_bytes(), 1);
        let channel = plan.channel(Route::Broadcast, grid.largest(own.elem), grid.count());
        for (round, chunk) in grid.blocks().enumerate() {
            plan.broadcast(channel, round, own.part(chunk));
            plan.collect(channel, round, |peer| of(peer).part(chunk));
        }
        plan.fill_table(TableStep::Sort { choices, tables: layout, dst: tables });
        Self { layout, tables, choices }
    }

    /// A rank's ids, padded with -1.
    pub fn ids(self, rank: usize) -> Region {
        let slots = Span { start: 1, len: self.layout.top_k.tokens * self.layout.top_k.k };
        self.choices.part(Block { rows: Span { start: rank, len: 1 }, cols: slots })
    }

    pub fn totals(self) -> Region {
        self.tables.cols(self.layout.span(Table::Totals))
    }

    pub fn groups(self, phase: usize) -> Region {
        self.tables.cols(self.layout.entry(Table::Groups, phase))
    }

    /// Opens the channel for tokens like `x`'s, as the first of `exchanges` that share the bank.
    pub fn open_dispatch(self, plan: &mut Builder, x: Region, exchanges: usize) -> Messages {
        plan.intermediate(ARRIVALS);
        self.open(plan, x, self.layout.list_slots().min(self.layout.top_k.tokens), exchanges)
    }

    /// Sends each rank the tokens of `x` that it first needs in `phase`, and fills that phase's `rows`.
    pub fn dispatch(self, plan: &mut Builder, by: Messages, phase: usize, x: Region, rows: Region) {
        let (arrivals, me, tokens) = (plan.operand(ARRIVALS), plan.rank, self.layout.top_k.tokens);
        let from = |peer| arrivals.rows(Span { start: peer * tokens, len: tokens });
        let expand = |plan: &mut Builder, peer, src| {
            let (list, all) =
                (self.list(Incoming, peer, phase), Span::to(self.layout.list_slots()));
            let [from, to] = [Table::Tokens, Table::Rows].map(|table| list.indices(table, all));
            plan.move_rows(RowMove { from, to, ..list.slots(all, src, rows) }, rows);
        };
        if self.layout.share(phase, false).is_none() {
            return expand(plan, me, x);
        }
        for (index, (round, Block { rows: part, cols })) in by.of(phase).enumerate() {
            for peer in plan.peers() {
                let (list, src) = (self.list(Outgoing, peer, phase), x.cols(cols));
                let from = list.indices(Table::NewTokens, part);
                let sent = RowMove { from, ..list.tokens(part, src, src) };
                plan.send_rows(by.channel, round, peer, sent);
            }
            if index == 0 {
                expand(plan, me, x);
            }
            for peer in plan.peers() {
                let src = plan.receive(by.channel, round, peer, Block::sized(part.len, cols.len));
                let (list, dst) = (self.list(Incoming, peer, phase), from(peer).cols(cols));
                let to = list.indices(Table::NewTokens, part);
                plan.move_rows(RowMove { to, ..list.tokens(part, src, dst) }, arrivals);
                plan.release(by.channel, round, peer);
            }
        }
        plan.peers().for_each(|peer| expand(plan, peer, from(peer)));
    }

    /// Opens the channel for experts' results, in the rest of the bank.
    pub fn open_return(self, plan: &mut Builder) -> Messages {
        let returned = plan.intermediate(RETURNED);
        self.open(plan, returned, self.layout.list_slots(), 1)
    }

    /// Returns a phase's `results` to their tokens' ranks.
    pub fn give_back(self, plan: &mut Builder, by: Messages, phase: usize, results: Region) {
        let (returned, me) = (plan.operand(RETURNED), plan.rank);
        let keep_own = |plan: &mut Builder| {
            let (list, all) = (self.list(Incoming, me, phase), Span::to(self.layout.list_slots()));
            let [from, to] = [Table::Rows, Table::Slots].map(|own| list.indices(own, all));
            plan.move_rows(RowMove { from, to, ..list.slots(all, results, returned) }, returned);
        };
        if self.layout.share(phase, false).is_none() {
            return keep_own(plan);
        }
        for (index, (round, Block { rows: part, cols })) in by.of(phase).enumerate() {
            for peer in plan.peers() {
                let (list, src) = (self.list(Incoming, peer, phase), results.cols(cols));
                let from = list.indices(Table::Rows, part);
                let sent = RowMove { from, ..list.slots(part, src, src) };
                plan.send_rows(by.channel, round, peer, sent);
            }
            if index == 0 {
                keep_own(plan);
            }
            for peer in plan.peers() {
                let src = plan.receive(by.channel, round, peer, Block::sized(part.len, cols.len));
                let (list, dst) = (self.list(Outgoing, peer, phase), returned.cols(cols));
                let to = list.indices(Table::Slots, part);
                plan.move_rows(RowMove { to, ..list.slots(part, src, dst) }, returned);
                plan.release(by.channel, round, peer);
            }
        }
    }

    /// Sums the results that have come back for each of this rank's tokens.
    pub fn sum(self, plan: &mut Builder, out: Region) {
        plan.weighted_sum(plan.operand(RETURNED), self.ids(plan.rank), plan.operand(WEIGHTS), out);
    }

    fn open(
        self,
        plan: &mut Builder,
        like: Region,
        list_rows: usize,
        exchanges: usize,
    ) -> Messages {
        let limit_elems = plan.message_elems(&vec![Route::Unicast; exchanges], like);
        let width = if list_rows == 0 { 0 } else { like.width() };
        let cols = Cut::new(width, limit_elems, 1, plan.profile.granule);
        let rows = Cut::new(list_rows, limit_elems / cols.longest().max(1), 1, 1);
        let message = Matrix { rows: rows.longest(), cols: cols.longest(), elem: like.elem };
        let rounds = self.layout.shares() * rows.count * cols.count;
        let channel = match exchanges {
            1 => plan.deep_channel(Route::Unicast, message, rounds),
            _ => plan.channel(Route::Unicast, message, rounds),
        };
        Messages { channel, rows, cols, layout: self.layout }
    }

    fn list(self, direction: Direction, peer: usize, phase: usize) -> List {
        List { sorted: self, index: self.layout.list(direction, peer, phase) }
    }
}

/// One pair's slots in one phase.
#[derive(Clone, Copy)]
struct List {
    sorted: Sorted,
    index: usize,
}

impl List {
    fn entry(self, table: Table) -> Region {
        self.sorted.tables.cols(self.sorted.layout.entry(table, self.index))
    }

    fn indices(self, table: Table, part: Span) -> Option<Region> {
        Some(self.entry(table).cols(part))
    }

    /// A move of a row for each slot in `part`, as yet without indices.
    fn slots(self, part: Span, src: Region, dst: Region) -> RowMove {
        let layout = self.sorted.layout;
        let usual = layout.top_k.usual_pair_slots().div_ceil(layout.shares());
        let (skipped, most_rows, count) = (part.start, part.len, self.entry(Table::SlotCounts));
        let usual_rows = usual.saturating_sub(skipped).min(most_rows);
        RowMove { src, from: None, to: None, count, skipped, most_rows, usual_rows, dst }
    }

    /// The same for each new token.
    fn tokens(self, part: Span, src: Region, dst: Region) -> RowMove {
        RowMove { count: self.entry(Table::TokenCounts), ..self.slots(part, src, dst) }
    }
}
