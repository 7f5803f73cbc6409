//! Messages that take no stage: the reader copies them out of the sender's operand (rule 13).
//!
//! A pair of ranks has at most one loan in each direction, which is one contiguous row.

use super::Builder;
use super::lanes::Pool;
use super::tiling::Cut;
use crate::ir::{Buffer, Event, Flag, Region, Step};

/// Failures and interrupts are noticed between pieces.
pub const PIECE_BYTES: usize = 4 << 20;

/// The signals of a plan's loans.
#[derive(Clone, Copy)]
pub struct Loans {
    /// The one that says "ready". The next one acknowledges.
    first_signal: usize,
}

impl Loans {
    fn event(self, rank: usize, is_ack: bool) -> Event {
        let signal = self.first_signal + usize::from(is_ack);
        Event { flag: Flag::Peer { rank, signal }, count: 1 }
    }
}

impl Builder<'_> {
    /// Reserves a channel's pair of signals for loans. All ranks must do so at the same point.
    pub fn loans(&mut self) -> Loans {
        self.channels += 1;
        Loans { first_signal: 2 * (self.channels - 1) }
    }

    /// Lets the peer `to` read `src`, a part of an input.
    pub fn lend(&mut self, loans: Loans, to: usize, src: Region) {
        let lane = self.lanes.fixed(Pool::Send, 0);
        self.lanes.run(lane, Step::Copy { src, dst: loan(self.rank, to, src) });
        self.lanes.signal(lane, loans.event(to, false));
    }

    /// Copies what the peer `from` lends to `dst`, and acknowledges it.
    pub fn borrow(&mut self, loans: Loans, from: usize, dst: Region) {
        let (src, lanes) =
            (loan(from, self.rank, dst), self.share_bytes(Pool::Receive, dst.size_bytes()));
        let piece_elems = PIECE_BYTES / dst.elem.size_bytes();
        let mut reads = Vec::new();
        for cols in Cut::new(dst.width(), piece_elems, lanes, self.profile.granule).pieces() {
            let lane = self.lanes.next(Pool::Receive);
            self.lanes.wait(lane, [loans.event(from, false)]);
            let step = Step::Copy { src: src.cols(cols), dst: dst.cols(cols) };
            reads.push(self.lanes.run(lane, step));
        }
        let lane = self.lanes.fixed(Pool::Receive, from);
        self.lanes.wait(lane, reads);
        self.lanes.signal(lane, loans.event(from, true));
    }

    /// Keeps the call from ending until the peer `to` has read its loan.
    pub fn await_return(&mut self, loans: Loans, to: usize) {
        self.lanes.wait(self.lanes.fixed(Pool::Send, 0), [loans.event(to, true)]);
    }
}

fn loan(lender: usize, reader: usize, like: Region) -> Region {
    Region { buffer: Buffer::Loan { lender, reader }, block: like.block.at_origin(), ..like }
}
