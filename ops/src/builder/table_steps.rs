//! Deals out the steps that take their rows from tables.
//!
//! Which rows such a step writes is not known, so lanes share it out by columns.

use super::lanes::Pool;
use super::{Builder, Channel, Cut, MEMORY_BOUND_ROWS};
use crate::ir::{Block, GroupedMatmul, Region, RowMove, Span, Step, TableStep};

/// A narrower part of a row is not worth a transfer of its own.
const LEAST_STRIP_BYTES: usize = 1024;
/// A thread passes messages on only between steps, so between hosts a matmul is up to this many.
const MOST_TURNS: usize = 4;

impl Builder<'_> {
    /// Adds a step that one vector lane runs whole.
    pub fn fill_table(&mut self, step: TableStep) {
        self.push(Pool::Receive, Step::Table(step));
    }

    /// Moves rows within this rank. Two moves may name one row, so each column of an operand has one
    /// lane, whose order decides. `whole` is the operand that the move's `dst` is part of.
    pub fn move_rows(&mut self, rows: RowMove, whole: Region) {
        self.count_moved(Pool::Receive, rows);
        let own = rows.dst.block.cols;
        for (key, strip) in self.column_strips(whole, self.lanes.count(Pool::Receive)).enumerate() {
            let start = strip.start.max(own.start);
            let len = strip.end().min(own.end()).saturating_sub(start);
            if len > 0 {
                let step = TableStep::Move(rows.cols(Span { start: start - own.start, len }));
                self.push_to(self.lanes.fixed(Pool::Receive, key), Step::Table(step));
            }
        }
    }

    /// Sends the peer `to` the rows that a move would gather, in place of its `dst`. Only as many
    /// travel as its count says.
    pub fn send_rows(&mut self, channel: Channel, round: usize, to: usize, rows: RowMove) {
        self.count_moved(Pool::Send, rows);
        let (size, link) = (Block::sized(rows.most_rows, rows.src.width()), self.lanes_to(to));
        let outbox = self.is_remote(to).then(|| self.outbox(channel, round, to, size));
        let stage = self.claim(channel, round, to, size);
        let gather = RowMove { dst: outbox.unwrap_or(stage), ..rows };
        for (key, strip) in link.iter().zip(self.column_strips(stage, link.len)) {
            let step = Step::Table(TableStep::Move(gather.cols(strip)));
            self.push_to(self.lanes.fixed(Pool::Send, key), step);
        }
        if let Some(src) = outbox {
            let put = TableStep::Move(RowMove { src, from: None, dst: stage, ..rows });
            self.push_to(self.lanes.fixed(Pool::Send, link.start), Step::Table(put));
        }
        self.announce(channel, round, to, stage);
    }

    /// Shares a grouped matmul out over the cube lanes. If they cannot apply its gate, they leave
    /// both products in `spare`, and vector lanes do.
    pub fn grouped_matmul(&mut self, product: GroupedMatmul, spare: Region) {
        let GroupedMatmul { a, b, gate, groups, usual: [active, rows], dst } = product;
        let profile = self.profile;
        if let (Some((activation, up_cols)), false) = (gate, profile.cube_adds) {
            let block = Block { cols: Span::to(spare.width()), ..b.first.block };
            let mut both = GroupedMatmul { gate: None, dst: spare, ..product };
            both.b.first.block = block;
            both.b.scales.iter_mut().for_each(|scales| scales.values.block.cols.len *= 2);
            self.grouped_matmul(both, spare);
            let count = groups.cols(Span { start: groups.width() - 1, len: 1 });
            for strip in self.column_strips(dst, self.lanes.count(Pool::Receive)) {
                let (gate, up) = (spare.cols(strip), spare.cols(strip.shifted(up_cols)));
                let (usual_rows, dst) = (active * rows, dst.cols(strip));
                let step = TableStep::Gate { activation, gate, up, count, usual_rows, dst };
                self.push(Pool::Receive, Step::Table(step));
            }
            return;
        }
        if let (Some(ring), Some(_)) = (self.unpack_ring, b.scales) {
            return self.unpacking_grouped_matmul(ring, product);
        }
        let flops =
            2.0 * (active * rows.max(MEMORY_BOUND_ROWS)) as f64 * b.first.block.elems() as f64;
        let lanes = self.share(Pool::Cube, flops / profile.share_flops as f64);
        let turns = (flops as usize / profile.least_message_flops).clamp(1, MOST_TURNS);
        let least = lanes.max(turns).min(dst.width() / profile.min_tile[1].max(profile.granule));
        for strip in Cut::new(dst.width(), profile.max_tile[1], least, profile.granule).pieces() {
            let part = GroupedMatmul { a, b: b.cols(strip), dst: dst.cols(strip), ..product };
            self.push(Pool::Cube, Step::Table(TableStep::Matmul(part)));
        }
    }

    /// Shares a [`TableStep::Sum`] out by tokens.
    pub fn weighted_sum(&mut self, src: Region, ids: Region, weights: Region, dst: Region) {
        let k = weights.width();
        for strip in self.strips(Pool::Receive, dst, k) {
            let slots = Span { start: strip.rows.start * k, len: strip.rows.len * k };
            let (src, ids) = (src.rows(slots).cols(strip.cols), ids.cols(slots));
            let (weights, dst) = (weights.rows(strip.rows), dst.part(strip));
            self.push(Pool::Receive, Step::Table(TableStep::Sum { src, ids, weights, dst }));
        }
    }

    fn count_moved(&mut self, pool: Pool, rows: RowMove) {
        self.share_bytes(pool, rows.usual_rows * rows.src.width() * rows.src.elem.size_bytes());
    }

    fn column_strips(&self, of: Region, lanes: usize) -> impl Iterator<Item = Span> + use<> {
        let least_bytes = LEAST_STRIP_BYTES.min(self.profile.share_bytes);
        let count = (of.width() * of.elem.size_bytes() / least_bytes).clamp(1, lanes);
        Cut::new(of.width(), of.width(), count, self.profile.granule).pieces()
    }
}
