//! Messages between ranks, through rings of stages.
//!
//! A channel carries one message a round from each rank to each reader. The sender signals that a
//! message is ready, and reuses its stage `depth` rounds later, once the readers have
//! acknowledged it (protocol rules 2 and 4). Every rank opens the same channels in the same
//! order, so all agree on where the stages are.

use super::Builder;
use super::lanes::Pool;
use crate::ir::{Block, Buffer, Event, Flag, Matrix, Region, Stage};

/// Who reads a channel's messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// Only the rank that wrote them.
    Local,
    /// Each has one reader, and is put into its heap.
    Unicast,
    /// All ranks read each one. Where they share memory, each host holds one copy of it.
    Broadcast,
}

#[derive(Clone, Copy)]
pub struct Channel {
    route: Route,
    /// The largest message.
    message: Matrix,
    stride_elems: usize,
    rounds: usize,
    /// How many stages each ring has.
    depth: usize,
    offset_bytes: usize,
    stage_bytes: usize,
    /// The signal that says "ready". The next one acknowledges.
    first_signal: usize,
}

impl Channel {
    /// The same channel, for a pair that has only `rounds` messages.
    pub fn lasting(self, rounds: usize) -> Self {
        Self { rounds, ..self }
    }

    fn ready(self, rank: usize, round: usize) -> Event {
        Self::event(rank, self.first_signal, round)
    }

    fn ack(self, rank: usize, round: usize) -> Event {
        Self::event(rank, self.first_signal + 1, round)
    }

    fn event(rank: usize, signal: usize, round: usize) -> Event {
        let count = u32::try_from(round + 1).expect("no plan that long fits in memory");
        Event { flag: Flag::Peer { rank, signal }, count }
    }
}

impl Builder<'_> {
    /// The largest message, if channels with these routes share the rest of the bank evenly.
    pub fn message_limit_bytes(&self, routes: &[Route]) -> usize {
        let stages = routes.iter().map(|&route| self.rings(route) * self.profile.depth);
        let align_bytes = self.profile.stage_align_bytes;
        let limit_bytes =
            (self.profile.bank_bytes - self.staging_bytes) / stages.sum::<usize>() / align_bytes
                * align_bytes;
        self.stage_room_bytes.update(|room_bytes| room_bytes.min(limit_bytes));
        limit_bytes
    }

    /// The best size for a message of whole or partial rows of `rows`. Around a matmul it holds a
    /// chunk of them, or a peer would starve each time that this rank's core is multiplying.
    pub fn message_elems(&self, routes: &[Route], rows: Region) -> usize {
        let (profile, elem_bytes) = (self.profile, rows.elem.size_bytes());
        let chunk_rows = self.operands.weight().map_or(0, |_| profile.chunk_rows);
        let best_elems =
            (profile.chunk_bytes / elem_bytes).max(chunk_rows.saturating_mul(rows.width()));
        best_elems.min(self.message_limit_bytes(routes) / elem_bytes)
    }

    /// The size of the smallest messages that are worth cutting `share` into, because nothing hides
    /// the first or the last. A matmul spends `flops_per_elem` on each of its elements.
    pub fn turn_elems(&self, share: Region, flops_per_elem: usize) -> usize {
        let profile = self.profile;
        let least_elems = (profile.least_message_bytes / share.elem.size_bytes())
            .min(profile.least_message_flops / flops_per_elem.max(1));
        share.block.elems().div_ceil(profile.least_turns).max(least_elems).max(1)
    }

    /// Opens a channel for `rounds` messages, each no larger than `message`.
    pub fn channel(&mut self, route: Route, message: Matrix, rounds: usize) -> Channel {
        // Scratch space waits for no link, so one stage to fill and one to read will do.
        let depth =
            if route == Route::Local && self.queues_puts() { 2 } else { self.profile.depth };
        self.open(route, message, rounds, depth)
    }

    /// The same for a plan's last channel. Between hosts it takes the rest of the bank, because an
    /// acknowledgement queues behind the data that is going its way.
    pub fn deep_channel(&mut self, route: Route, message: Matrix, rounds: usize) -> Channel {
        let (profile, stage_bytes) = (self.profile, self.stage_bytes(message));
        let room = (profile.bank_bytes - self.staging_bytes) / self.rings(route) / stage_bytes;
        let depth = if self.queues_puts() { room.min(rounds) } else { 0 };
        self.open(route, message, rounds, depth.max(profile.depth))
    }

    /// How many rounds to send before the first is used.
    pub fn lead(&self, channel: Channel) -> usize {
        if self.queues_puts() { channel.depth - 1 } else { self.profile.sends_ahead.into() }
    }

    fn queues_puts(&self) -> bool {
        self.profile.async_puts && self.profile.hosts.are_several()
    }

    fn open(&mut self, route: Route, message: Matrix, rounds: usize, depth: usize) -> Channel {
        let (stride_elems, stage_bytes) = (self.stride_elems(message), self.stage_bytes(message));
        let (offset_bytes, first_signal) = (self.staging_bytes, 2 * self.channels);
        self.staging_bytes += stage_bytes * self.rings(route) * depth;
        self.channels += usize::from(route != Route::Local);
        assert!(self.staging_bytes <= self.profile.bank_bytes, "the stages outgrew the bank");
        Channel {
            route,
            message,
            stride_elems,
            rounds,
            depth,
            offset_bytes,
            stage_bytes,
            first_signal,
        }
    }

    fn stage_bytes(&self, message: Matrix) -> usize {
        let padded = Matrix { cols: self.stride_elems(message), ..message };
        padded.size_bytes().max(1).next_multiple_of(self.profile.stage_align_bytes)
    }

    /// The distance between a stage's rows. Padding adds at most a quarter.
    fn stride_elems(&self, message: Matrix) -> usize {
        let align_elems = self.profile.row_align_bytes.div_ceil(message.elem.size_bytes());
        let padded = Matrix { cols: message.cols.next_multiple_of(align_elems), ..message };
        let pays = self.operands.weight().is_some() && message.cols >= 4 * align_elems;
        if pays && padded.size_bytes() <= self.stage_room_bytes.get() {
            padded.cols
        } else {
            message.cols
        }
    }

    /// A stage of this rank's own to fill: scratch space, or a message to broadcast.
    pub fn stage(&mut self, channel: Channel, round: usize, size: Block) -> Region {
        self.outbox(channel, round, self.rank, size)
    }

    /// The best place to build a message for `to`. Over shared memory that is its destination.
    pub fn outbox(&mut self, channel: Channel, round: usize, to: usize, size: Block) -> Region {
        if self.reaches(to) {
            return self.claim(channel, round, to, size);
        }
        let stage = self.locate(channel, round, self.rank, self.ranks() + to, size);
        self.reuse(channel, round, stage, Some(to).filter(|&to| self.async_puts(to)));
        stage
    }

    /// Delivers `message` to the peer `to`.
    pub fn send(&mut self, channel: Channel, round: usize, to: usize, mut message: Region) {
        let outbox =
            |plan: &Self| plan.locate(channel, round, plan.rank, plan.ranks() + to, message.block);
        if self.is_remote(to) && message != outbox(self) {
            let outbox = self.outbox(channel, round, to, message.block);
            self.pack(message, outbox);
            message = outbox;
        }
        let stage = self.deliver(channel, round, to, message);
        self.announce(channel, round, to, stage);
    }

    /// Delivers `message` to every peer.
    pub fn broadcast(&mut self, channel: Channel, round: usize, message: Region) {
        let mut copies = Vec::new();
        let mut copy_for = |plan: &mut Self, to, source| {
            let place = plan.destination(channel, round, plan.rank, to, message.block);
            if !copies.contains(&place) {
                copies.push(plan.deliver(channel, round, to, source));
            }
            place
        };
        // Each peer reads in its own rotation, so the one before us is the first to want it.
        for peer in self.rotation().rev().take(self.ranks() - 1) {
            let source =
                if self.is_remote(peer) { copy_for(self, self.rank, message) } else { message };
            let stage = copy_for(self, peer, source);
            self.announce(channel, round, peer, stage);
        }
    }

    /// The message that the peer `from` sends in this round. Steps that read it wait for it.
    pub fn receive(&mut self, channel: Channel, round: usize, from: usize, size: Block) -> Region {
        let stage = self.destination(channel, round, from, self.rank, size);
        self.hazards.receive(stage, channel.ready(from, round));
        stage
    }

    /// Lets the peer `from` reuse the stage of its message, once the reads so far are done.
    pub fn release(&mut self, channel: Channel, round: usize, from: usize) {
        // The last messages are acknowledged by the next call's header (rule 6).
        if round + channel.depth < channel.rounds {
            let stage = self.destination(channel, round, from, self.rank, Block::sized(0, 0));
            let lane = self.lanes.fixed(Pool::Receive, from);
            self.lanes.wait(lane, self.hazards.before_release(stage));
            self.lanes.signal(lane, channel.ack(from, round));
        }
    }

    /// Copies each peer's message of this round to its `place`, and releases it.
    pub fn collect(&mut self, channel: Channel, round: usize, place: impl Fn(usize) -> Region) {
        for peer in self.peers() {
            let arrived = self.receive(channel, round, peer, place(peer).block);
            self.copy(arrived, place(peer));
            self.release(channel, round, peer);
        }
    }

    /// Puts `message` where `to` will look for it, unless it was built there.
    fn deliver(&mut self, channel: Channel, round: usize, to: usize, message: Region) -> Region {
        if message == self.destination(channel, round, self.rank, to, message.block) {
            return message;
        }
        let stage = self.claim(channel, round, to, message.block);
        match self.reaches(to) {
            true => self.pack(message, stage),
            false => self.put(to, message, stage),
        }
        stage
    }

    pub(super) fn announce(&mut self, channel: Channel, round: usize, to: usize, stage: Region) {
        let lane = self.lanes.fixed(Pool::Send, self.lanes_to(to).start);
        self.lanes.wait(lane, self.hazards.before_read(stage));
        self.lanes.signal(lane, channel.ready(to, round));
    }

    /// The destination of a message to `to`, ordered after the readers of its last content.
    pub(super) fn claim(
        &mut self,
        channel: Channel,
        round: usize,
        to: usize,
        size: Block,
    ) -> Region {
        let stage = self.destination(channel, round, self.rank, to, size);
        let is_source = channel.route == Route::Broadcast && to == self.rank;
        let reads = |&peer: &usize| {
            peer == to || self.is_read_in_place(channel.route) || is_source && self.async_puts(peer)
        };
        let readers: Vec<_> = self.peers().filter(reads).collect();
        self.reuse(channel, round, stage, readers);
        stage
    }

    /// Starts a new use of `stage` once `readers` have acknowledged the last. An asynchronous put
    /// counts as their read: nothing else shows that it is done with its source.
    fn reuse(
        &mut self,
        channel: Channel,
        round: usize,
        stage: Region,
        readers: impl IntoIterator<Item = usize>,
    ) {
        let last_use = round.checked_sub(channel.depth);
        let acks = readers.into_iter().filter_map(|peer| Some(channel.ack(peer, last_use?)));
        self.hazards.claim(stage, acks);
    }

    /// Where `to` reads the message from `from`.
    fn destination(
        &self,
        channel: Channel,
        round: usize,
        from: usize,
        to: usize,
        size: Block,
    ) -> Region {
        let hosts = self.profile.hosts;
        let holder = match self.is_read_in_place(channel.route) {
            false => to,
            true if hosts.together(from, to) => from,
            // The ranks of a host share out the senders.
            true => hosts.beside(to, self.ranks()).cycle().nth(from).expect("`to` is there"),
        };
        self.locate(channel, round, holder, from % self.rings(channel.route), size)
    }

    fn locate(
        &self,
        channel: Channel,
        round: usize,
        rank: usize,
        ring: usize,
        size: Block,
    ) -> Region {
        let index = ring * channel.depth + round % channel.depth;
        let offset_bytes = channel.offset_bytes + index * channel.stage_bytes;
        let Matrix { rows, cols, elem } = channel.message;
        assert!(size.rows.len <= rows && size.cols.len <= cols, "the message outgrew its stage");
        // Between hosts a put is one run of bytes, so gaps between its rows would travel too.
        let stride_elems =
            if self.profile.hosts.are_several() { size.cols.len } else { channel.stride_elems };
        let buffer = Buffer::Heap(Stage { rank, offset_bytes, stride_elems });
        Region { buffer, elem, block: size.at_origin() }
    }

    fn async_puts(&self, to: usize) -> bool {
        self.profile.async_puts && self.is_remote(to)
    }

    fn is_read_in_place(&self, route: Route) -> bool {
        route == Route::Broadcast && self.profile.shared_memory
    }

    /// How many rings each heap holds: one for each sender that writes to it, and where a peer may
    /// be out of reach, one more for each reader, to build its messages in.
    fn rings(&self, route: Route) -> usize {
        let reaches_all = self.profile.shared_memory && !self.profile.hosts.are_several();
        match route {
            Route::Local => 1,
            Route::Broadcast if reaches_all => 1,
            Route::Unicast if !reaches_all => 2 * self.ranks(),
            _ => self.ranks(),
        }
    }
}
