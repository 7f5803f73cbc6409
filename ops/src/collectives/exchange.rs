//! Collectives in which each pair of ranks has a row of its own length to move.
//!
//! A rank may know only its own lengths, so the size of a message depends on the profile alone.
//! Every rank takes the rounds in order, and sends before it receives.

use super::chain::Chain;
use crate::builder::{Builder, Channel, PIECE_BYTES, Route};
use crate::ir::{Block, Elem, Matrix, Reduction};

/// Moves `sends[r]` to rank `r`, and fills `receives[r]` from it. A broadcast sends all the same.
///
/// Within a host, a row of at least `least_loan_bytes` is lent. It must be one region at both ends.
pub fn exchange(
    plan: &mut Builder,
    route: Route,
    [sends, receives]: [&[Chain]; 2],
    least_loan_bytes: usize,
) {
    let (me, hosts, peers) = (plan.rank, plan.profile.hosts, Vec::from_iter(plan.peers()));
    let split = |rows: &[Chain]| -> (Vec<usize>, Vec<usize>) {
        let is_lent =
            |&peer: &usize| hosts.together(me, peer) && rows[peer].size_bytes() >= least_loan_bytes;
        peers.iter().copied().partition(is_lent)
    };
    let ((borrowers, readers), (lenders, writers)) = (split(sends), split(receives));
    let (loans, windows) = (plan.loans(), Windows::open(plan, route, sends[me].elem));

    borrowers.iter().for_each(|&peer| plan.lend(loans, peer, sends[peer].region()));
    let staged = readers.iter().map(|&peer| &sends[peer]);
    let staged = staged.chain(writers.iter().map(|&peer| &receives[peer]));
    // Beside messages, our own row goes in their pieces, which are in the cache by then.
    let own_windows = match readers.is_empty() {
        true => Windows { len_elems: PIECE_BYTES / sends[me].elem.size_bytes(), ..windows },
        false => windows,
    };
    let rounds = staged.map(|row| windows.count(row)).chain([own_windows.count(&sends[me])]).max();
    for round in 0..rounds.unwrap_or(0) {
        let mut messages =
            readers.iter().filter_map(|&peer| Some((peer, windows.get(&sends[peer], round)?)));
        if route == Route::Unicast {
            messages.for_each(|(peer, row)| row.send(plan, windows.channel, round, peer));
        } else if let Some((_, row)) = messages.next() {
            row.broadcast(plan, windows.channel, round);
        }
        if let Some(own) = own_windows.get(&sends[me], round).filter(|_| sends[me] != receives[me])
        {
            own_windows.get(&receives[me], round).expect("it is as long").assign(plan, &own);
        }
        for &peer in &writers {
            if let Some(row) = windows.get(&receives[peer], round) {
                row.receive(plan, windows.channel_for(&receives[peer]), round, peer);
            }
        }
    }
    lenders.iter().for_each(|&peer| plan.borrow(loans, peer, receives[peer].region()));
    borrowers.iter().for_each(|&peer| plan.await_return(loans, peer));
}

/// Moves `sends[r]` to rank `r`, which combines what all ranks send it into its `out`.
pub fn reduce_scatter(plan: &mut Builder, sends: &[Chain], out: &Chain, reduction: Reduction) {
    let (me, windows) = (plan.rank, Windows::open(plan, Route::Unicast, out.elem));
    let everybody: Vec<_> = (0..plan.ranks()).collect();
    for round in 0..sends.iter().map(|row| windows.count(row)).max().unwrap_or(0) {
        for peer in plan.peers() {
            if let Some(row) = windows.get(&sends[peer], round) {
                row.send(plan, windows.channel, round, peer);
            }
        }
        if let (Some(own), Some(dst)) = (windows.get(&sends[me], round), windows.get(out, round)) {
            let message = (windows.channel_for(out), round);
            super::reduce::combine(plan, message, &everybody, &own, reduction, &dst);
        }
    }
}

/// A channel, and the cut of any row into its messages.
#[derive(Clone, Copy)]
struct Windows {
    channel: Channel,
    len_elems: usize,
}

impl Windows {
    fn open(plan: &mut Builder, route: Route, elem: Elem) -> Self {
        let len_bytes = plan.message_limit_bytes(&[route]).min(plan.profile.chunk_bytes);
        let message = Matrix { rows: 1, cols: len_bytes / elem.size_bytes(), elem };
        Self { channel: plan.deep_channel(route, message, usize::MAX), len_elems: message.cols }
    }

    fn count(&self, row: &Chain) -> usize {
        row.size.cols.len.div_ceil(self.len_elems)
    }

    fn get(&self, row: &Chain, round: usize) -> Option<Chain> {
        let window = Block::sized(1, self.len_elems).right(round * self.len_elems);
        (round < self.count(row)).then(|| row.part(window))
    }

    /// The channel as the reader of `row` uses it.
    fn channel_for(&self, row: &Chain) -> Channel {
        self.channel.lasting(self.count(row))
    }
}
