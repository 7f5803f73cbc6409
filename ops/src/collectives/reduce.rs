//! All-reduce, and reduce to a root. Every rank gets the same bits, because each element is either
//! combined by one rank, or by all from the same parts in the same order.

use std::collections::VecDeque;

use super::chain::Chain;
use crate::builder::{Builder, Channel, Grid, Route};
use crate::ir::{Block, Hosts, Reduction};

/// `out = reduction(every rank's x)`, on `root` or on all ranks.
pub struct Reduce<'a> {
    pub x: &'a Chain,
    pub out: &'a Chain,
    pub reduction: Reduction,
    pub root: Option<usize>,
}

impl Reduce<'_> {
    pub fn schedule(&self, plan: &mut Builder) {
        // Between two ranks one exchange moves no more data than two.
        match plan.ranks() <= 2 || plan.ranks() * self.x.size_bytes() <= plan.profile.one_shot_bytes
        {
            true => self.one_shot(plan),
            false => self.in_shares(plan),
        }
    }

    /// Every rank that wants the result gets each rank's tiles, and combines them.
    fn one_shot(&self, plan: &mut Builder) {
        let grid = self.grid(plan, self.x.size, &[self.route()]);
        let channel = plan.deep_channel(self.route(), grid.largest(self.x.elem), grid.count());
        let everybody: Vec<_> = (0..plan.ranks()).collect();
        for (round, tile) in grid.blocks().enumerate() {
            let own = self.x.part(tile);
            match self.root {
                None if plan.ranks() > 1 => own.broadcast(plan, channel, round),
                Some(root) if root != plan.rank => own.send(plan, channel, round, root),
                _ => {}
            }
            if self.is_wanted_by(plan.rank) {
                let dst = self.out.part(tile);
                combine(plan, (channel, round), &everybody, &own, self.reduction, &dst);
            }
        }
    }

    /// Each share of the result has an owner, who combines it and hands it out.
    ///
    /// The ranks of a host first combine their terms, so that of H hosts each sends 2 (H - 1) / H of
    /// the data, which is no more than a ring of their ranks sends.
    fn in_shares(&self, plan: &mut Builder) {
        let (me, size, elem) = (plan.rank, self.x.size, self.x.elem);
        let mut routes = vec![Route::Unicast, self.route(), Route::Unicast];
        let has_room = plan.message_limit_bytes(&routes) >= elem.size_bytes();
        // Each host's sum is rounded, which a small call's one exchange would not do.
        let sums_by_host = has_room && !plan.profile.batch_invariant;
        let hosts = Some(plan.profile.hosts).filter(|hosts| hosts.are_several() && sums_by_host);
        let clusters = clusters(hosts, plan.ranks());
        let is_flat = clusters.len() == plan.ranks();
        routes.truncate(if is_flat { 2 } else { 3 });

        // The first `columns` ranks of each cluster own a share. Those at one position form a column.
        let columns = clusters.iter().map(Vec::len).min().expect("there is a rank");
        let home = clusters.iter().position(|ranks| ranks.contains(&me)).expect("it has one");
        let own_column = clusters[home][..columns].iter().position(|&rank| rank == me);
        let shares = clusters.len() * columns;
        let share = |index| match size.rows.len >= size.cols.len.min(8 * shares) {
            true => Block { rows: size.rows.piece(index, shares, 1), ..size },
            false => Block { cols: size.cols.piece(index, shares, 1), ..size },
        };
        let grid = self.grid(plan, share(0), &routes);
        let tile = |round, cluster, column| grid.block(share(cluster * columns + column), round);
        let (message, rounds) = (grid.largest(elem), grid.count());
        let parts = plan.channel(Route::Unicast, message, rounds);
        let results = plan.channel(self.route(), message, rounds);
        let terms =
            (!is_flat).then(|| plan.channel(Route::Unicast, message, rounds * clusters.len()));
        let (first, last) = match self.reduction {
            Reduction::Avg => (Reduction::Sum, Reduction::SumOver(plan.ranks() as u8)),
            reduction => (reduction, reduction),
        };

        // With a lag, three rounds are under way at once, so that no link waits for a sum.
        let (lag, mut own_parts) = (usize::from(plan.profile.sends_ahead), VecDeque::new());
        for turn in 0..rounds + 2 * lag {
            for step in (0..clusters.len()).filter(|_| turn < rounds) {
                let cluster = (home + 1 + step) % clusters.len();
                let term = |column| self.x.part(tile(turn, cluster, column));
                let local = terms.map(|terms| (terms, turn * clusters.len() + step));
                for column in (0..columns).filter(|&column| own_column != Some(column)) {
                    let (terms, round) = local.expect("the cluster has several ranks");
                    term(column).send(plan, terms, round, clusters[home][column]);
                }
                let Some(column) = own_column else { continue };
                let (owner, own) = (clusters[cluster][column], term(column));
                match local.filter(|_| clusters[home].len() > 1) {
                    None if owner == me => own_parts.push_back(own),
                    None => own.send(plan, parts, turn, owner),
                    Some(local) => {
                        let part = plan.outbox(parts, turn, owner, own.size);
                        combine(plan, local, &clusters[home], &own, first, &part.into());
                        match owner == me {
                            true => own_parts.push_back(part.into()),
                            false => plan.send(parts, turn, owner, part),
                        }
                    }
                }
            }
            if let (Some(round), Some(column)) = (turn.checked_sub(lag), own_column)
                && let Some(own) = own_parts.pop_front()
            {
                let senders: Vec<_> = clusters.iter().map(|ranks| ranks[column]).collect();
                self.hand_out(plan, (results, round), tile(round, home, column), |plan, dst| {
                    combine(plan, (parts, round), &senders, &own, last, dst);
                });
            }
            let round = turn.checked_sub(2 * lag).filter(|_| self.is_wanted_by(me));
            let Some(round) = round else { continue };
            for cluster in (home..clusters.len()).chain(0..home) {
                for column in (0..columns).filter(|&column| clusters[cluster][column] != me) {
                    let dst = self.out.part(tile(round, cluster, column));
                    dst.receive(plan, results, round, clusters[cluster][column]);
                }
            }
        }
    }

    /// Has `make` fill a tile of the result, and delivers it to all who want it.
    fn hand_out(
        &self,
        plan: &mut Builder,
        (channel, round): (Channel, usize),
        tile: Block,
        make: impl FnOnce(&mut Builder, &Chain),
    ) {
        if self.root == Some(plan.rank) {
            return make(plan, &self.out.part(tile));
        }
        let message = plan.outbox(channel, round, self.root.unwrap_or(plan.rank), tile);
        make(plan, &message.into());
        match self.root {
            Some(root) => plan.send(channel, round, root, message),
            None => {
                plan.broadcast(channel, round, message);
                self.out.part(tile).assign(plan, &message.into());
            }
        }
    }

    fn grid(&self, plan: &Builder, size: Block, routes: &[Route]) -> Grid {
        let limit_bytes = plan.message_limit_bytes(routes).min(plan.profile.chunk_bytes);
        Grid::for_copies(size, limit_bytes / self.x.elem.size_bytes(), plan.profile.granule)
    }

    fn route(&self) -> Route {
        if self.root.is_some() { Route::Unicast } else { Route::Broadcast }
    }

    fn is_wanted_by(&self, rank: usize) -> bool {
        self.root.is_none_or(|root| root == rank)
    }
}

/// Combines `own` and this round's messages from the other `ranks`, in their order.
pub fn combine(
    plan: &mut Builder,
    (channel, round): (Channel, usize),
    ranks: &[usize],
    own: &Chain,
    reduction: Reduction,
    dst: &Chain,
) {
    let me = plan.rank;
    let part = |&rank: &usize| match rank == me {
        true => own.clone(),
        false => plan.receive(channel, round, rank, own.size).into(),
    };
    let parts: Vec<_> = ranks.iter().map(part).collect();
    dst.reduce(plan, &parts, reduction);
    ranks.iter().filter(|&&rank| rank != me).for_each(|&peer| plan.release(channel, round, peer));
}

/// The ranks of each host, or else each rank by itself.
fn clusters(hosts: Option<Hosts>, ranks: usize) -> Vec<Vec<usize>> {
    let Some(hosts) = hosts else { return (0..ranks).map(|rank| vec![rank]).collect() };
    let firsts = (0..ranks).filter(|&rank| hosts.first(rank) == rank);
    firsts.map(|first| hosts.beside(first, ranks).collect()).collect()
}
