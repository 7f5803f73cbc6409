//! Turns a planner's sequential program into lanes.
//!
//! A planner says what happens, in an order that would be right on one core. The builder cuts
//! each action into steps, deals them to lanes, and adds the waits and signals that keep that
//! order wherever two steps touch the same stage. Every lane is a subsequence of the program, so
//! if the programs of all ranks cannot deadlock, neither can the lanes.

mod channel;
mod hazards;
mod lanes;
mod loan;
mod product;
mod relay;
mod table_steps;
mod tiling;
mod unpack;
mod watch;

use std::cell::Cell;

pub use channel::{Channel, Route};
use hazards::Hazards;
use lanes::{Lanes, Pool};
pub use loan::PIECE_BYTES;
pub use product::{Format, MatmulExpr, Weight};
use shmem_symm::Result;
pub use tiling::{Cut, Grid};
pub use watch::Check;
use watch::Watch;

use crate::ir::{
    Access, Block, Buffer, Elem, Epilogue, Operand, Operands, Plan, Profile, Reduction, Region,
    Span, Stage, Step, UnpackRing,
};

/// Below this many rows a matmul's time is that of reading the weight, which is the same for all.
pub(crate) const MEMORY_BOUND_ROWS: usize = 16;

/// One rank's plan, under construction.
pub struct Builder<'a> {
    operands: &'a Operands,
    /// The fewest chunks to cut each rank's rows into, or 0 for the planner's choice.
    pub turns: usize,
    pub profile: &'a Profile,
    pub rank: usize,
    lanes: Lanes,
    hazards: Hazards,
    parts: Vec<Region>,
    channels: usize,
    staging_bytes: usize,
    /// The least limit on a message that the planner has been given. Up to it, a stage may grow.
    stage_room_bytes: Cell<usize>,
    /// How many tiles have passed through the scratch stages.
    scratch_tiles: usize,
    unpack_ring: Option<UnpackRing>,
    /// How many strips have passed through it.
    unpacked_strips: usize,
    /// The work so far, in units that are each worth a core.
    shares: f64,
    watch: Watch<'a>,
}

impl<'a> Builder<'a> {
    pub fn new(
        operands: &'a Operands,
        turns: usize,
        unpack_ring: Option<UnpackRing>,
        profile: &'a Profile,
        rank: usize,
        check: Check<'a>,
    ) -> Self {
        let is_in_place = |index: &usize| operands.0[*index].0.access == Access::InPlace;
        Self {
            operands,
            turns,
            profile,
            rank,
            lanes: Lanes::new(profile, unpack_ring.is_some()),
            hazards: Hazards::new((0..operands.0.len()).filter(is_in_place).collect()),
            parts: Vec::new(),
            channels: 0,
            staging_bytes: unpack_ring.map_or(0, UnpackRing::size_bytes),
            stage_room_bytes: Cell::new(usize::MAX),
            scratch_tiles: 0,
            unpack_ring,
            unpacked_strips: 0,
            shares: 0.0,
            watch: Watch::new(check),
        }
    }

    /// The plan that `planner` describes, unless the builder's check fails meanwhile.
    pub fn build(mut self, planner: impl FnOnce(&mut Self)) -> Result<Plan> {
        watch::catch(|| planner(&mut self))?;
        Ok(Plan {
            operands: self.operands.clone(),
            lanes: self.lanes.finish(self.profile.flag_limit),
            parts: self.parts,
            staging_bytes: self.staging_bytes,
            unpack_ring: self.unpack_ring,
            useful_cores: (self.shares as usize).max(1),
        })
    }

    pub fn ranks(&self) -> usize {
        self.profile.ranks
    }

    /// The whole of an operand, if the call has it.
    pub fn optional(&self, operand: Operand) -> Option<Region> {
        let (index, matrix) = self.operands.find(operand)?;
        Some(Region::whole(Buffer::Operand(index), matrix))
    }

    pub fn operand(&self, operand: Operand) -> Region {
        self.optional(operand).expect("the call has this operand")
    }

    /// The whole of an output that later steps read, and so wait for.
    pub fn intermediate(&mut self, operand: Operand) -> Region {
        let region = self.operand(operand);
        self.hazards.claim(region, []);
        region
    }

    /// Every rank, starting with this one, so that no two ranks pick the same peer at once.
    pub fn rotation(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank..self.ranks()).chain(0..self.rank)
    }

    /// The same without this rank.
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        self.rotation().skip(1)
    }

    /// Every rank in runs of `size` adjacent ones, starting with the run that holds this one.
    pub fn batches(&self, size: usize) -> impl DoubleEndedIterator<Item = Span> + use<> {
        let (ranks, own) = (self.ranks(), self.rank / size);
        let batch = move |index| Span { start: index * size, len: size.min(ranks - index * size) };
        (own..ranks.div_ceil(size)).chain(0..own).map(batch)
    }

    /// `dst = product`, shared out over the cube lanes.
    pub fn matmul(&mut self, product: MatmulExpr, dst: Region) {
        if dst.block.elems() == 0 {
            return;
        }
        let depth = product.a.width();
        if depth == 0 && !self.profile.cube_adds {
            return self.reduce(&[], Reduction::Sum, Epilogue::adding(product.addend), dst);
        }
        if let (Some(ring), Format::Grouped(_)) = (self.unpack_ring, product.b.format) {
            return self.unpacking_matmul(ring, product, dst);
        }
        let rows = dst.height().max(MEMORY_BOUND_ROWS) as f64;
        let flops = 2.0 * rows * depth as f64 * dst.width() as f64;
        let lanes = self.share(Pool::Cube, flops / self.profile.share_flops as f64);
        for tile in
            Grid::for_lanes(dst.block, lanes, self.profile).swizzled(self.profile.swizzle_tiles)
        {
            let MatmulExpr { a, b: Weight { values: b, format }, row_scales, addend } =
                product.part(tile);
            // Scales that hold for all of K can wait until the sums are done.
            let (scales, col_scales) = match format {
                Format::Plain => (None, None),
                Format::ColScaled(scales) => (None, Some(scales)),
                Format::Grouped(scales) => (Some(scales.rows(Span::to(depth))), None),
            };
            let (epilogue, dst) = (Epilogue { row_scales, col_scales, addend }, dst.part(tile));
            let is_int8 = a.elem == Elem::I8;
            if self.profile.cube_adds || epilogue.is_empty() && !is_int8 {
                self.push(Pool::Cube, Step::Matmul { a, b, scales, epilogue, dst });
            } else {
                let sums = self.scratch(tile, if is_int8 { Elem::I32 } else { Elem::F32 });
                self.push(
                    Pool::Cube,
                    Step::Matmul { a, b, scales, epilogue: Epilogue::default(), dst: sums },
                );
                self.reduce(&[sums], Reduction::Sum, epilogue, dst);
            }
        }
    }

    /// The next of the stages that follow the bank, for sums of four bytes each.
    fn scratch(&mut self, tile: Block, elem: Elem) -> Region {
        let [rows, cols] = self.profile.max_tile;
        let used_bytes = self.scratch_tiles * rows * cols * Elem::F32.size_bytes();
        let offset_bytes = self.profile.bank_bytes + used_bytes % self.profile.scratch_bytes();
        self.scratch_tiles += 1;
        let buffer = Buffer::Heap(Stage { rank: self.rank, offset_bytes, stride_elems: cols });
        let stage = Region { buffer, elem, block: tile.at_origin() };
        self.hazards.claim(stage, []);
        stage
    }

    /// `dst = src`.
    pub fn copy(&mut self, src: Region, dst: Region) {
        self.copy_on(Pool::Receive, src, dst);
    }

    /// The same where `dst` is part of a message to send.
    pub fn pack(&mut self, src: Region, dst: Region) {
        self.copy_on(Pool::Send, src, dst);
    }

    /// `dst = epilogue(reduction(parts))`.
    pub fn reduce(
        &mut self,
        parts: &[Region],
        reduction: Reduction,
        epilogue: Epilogue,
        dst: Region,
    ) {
        for strip in self.strips(Pool::Receive, dst, parts.len()) {
            let start = self.parts.len();
            self.parts.extend(parts.iter().map(|part| part.part(strip)));
            let parts = Span { start, len: parts.len() };
            let (epilogue, dst) = (epilogue.part(strip), dst.part(strip));
            self.push(Pool::Receive, Step::Reduce { parts, reduction, epilogue, dst });
        }
    }

    /// `dst` = each row of `src` over its root mean square, times `gamma`.
    pub fn norm(&mut self, src: Region, gamma: Region, eps: f32, dst: Region) {
        let lanes = self.share_bytes(Pool::Receive, 2 * src.size_bytes());
        for rows in Cut::new(src.height(), src.height(), lanes, 1).pieces() {
            let (src, dst) = (src.rows(rows), dst.rows(rows));
            self.push(Pool::Receive, Step::Norm { src, gamma, eps, dst });
        }
    }

    fn copy_on(&mut self, pool: Pool, src: Region, dst: Region) {
        for strip in self.strips(pool, dst, 1) {
            self.push(pool, Step::Copy { src: src.part(strip), dst: dst.part(strip) });
        }
    }

    fn is_remote(&self, peer: usize) -> bool {
        !self.profile.hosts.together(self.rank, peer)
    }

    /// Whether any step can address that rank's heap.
    fn reaches(&self, rank: usize) -> bool {
        rank == self.rank || self.profile.shared_memory && !self.is_remote(rank)
    }

    /// `dst = src`, where `dst` is on the peer `to`, by the lanes that serve that peer.
    fn put(&mut self, to: usize, src: Region, dst: Region) {
        let link = self.lanes_to(to);
        let lanes = self.share_bytes(Pool::Send, dst.size_bytes()).min(link.len);
        let strips = Grid::strips(dst.block, lanes, self.profile.granule).blocks();
        for (key, strip) in link.iter().cycle().zip(strips) {
            let step = Step::Copy { src: src.part(strip), dst: dst.part(strip) };
            self.push_to(self.lanes.fixed(Pool::Send, key), step);
        }
    }

    /// The sending lanes that serve a peer. Each peer has its own, so that all links are busy at
    /// once, and none waits for another.
    fn lanes_to(&self, peer: usize) -> Span {
        let (ranks, lanes) = (self.ranks(), self.lanes.count(Pool::Send));
        // A signal to another host follows only its own lane's puts, which several ranks may read.
        let is_shared = self.is_remote(peer) && self.profile.shared_memory;
        let peer = if is_shared { self.profile.hosts.first(peer) } else { peer };
        let link = (peer + ranks - self.rank - 1) % ranks;
        let own = match lanes < ranks {
            true => Span { start: link, len: 1 },
            false => Span::to(lanes).piece(link, ranks - 1, 1),
        };
        if self.is_remote(peer) { Span { len: 1, ..own } } else { own }
    }

    /// Shares out a vector action that reads `dst`'s size `inputs` times.
    fn strips(
        &mut self,
        pool: Pool,
        dst: Region,
        inputs: usize,
    ) -> impl Iterator<Item = Block> + use<> {
        let lanes = self.share_bytes(pool, dst.size_bytes() * inputs);
        Grid::strips(dst.block, lanes, self.profile.granule).blocks()
    }

    /// Counts some work, and says how many of the pool's lanes it deserves.
    fn share(&mut self, pool: Pool, shares: f64) -> usize {
        self.shares += shares;
        (shares as usize).clamp(1, self.lanes.count(pool))
    }

    /// The same for work that reads that many bytes.
    fn share_bytes(&mut self, pool: Pool, read_bytes: usize) -> usize {
        self.share(pool, read_bytes as f64 / self.profile.share_bytes as f64)
    }

    /// Adds a step to the pool's next lane.
    fn push(&mut self, pool: Pool, step: Step) {
        if step.writes().is_some_and(|dst| dst.block.elems() > 0) {
            let lane = match step {
                // No other core can take over a lane that got all the whole tiles.
                Step::Matmul { a, dst, .. } if self.profile.flag_limit.is_some() => {
                    self.lanes.idlest_cube([dst.height(), a.width(), dst.width()])
                }
                _ => self.lanes.next(pool),
            };
            self.push_to(lane, step);
        }
    }

    /// Adds a step to a lane, after whatever it depends on.
    fn push_to(&mut self, lane: usize, step: Step) {
        self.watch.step();
        let dst = step.writes().expect("the step does work");
        if dst.block.elems() == 0 {
            return;
        }
        let inputs = step.reads(&self.parts).flat_map(|src| self.hazards.before_read(src));
        self.lanes.wait(lane, inputs.chain(self.hazards.before_write(dst)));
        let done = self.lanes.run(lane, step);
        // Nothing writes `dst` again, so nothing need wait for this step's own read of it.
        let reads = step.reads(&self.parts).filter(|&src| src != dst);
        reads.for_each(|src| self.hazards.read(src, done));
        self.hazards.write(dst, done);
    }
}
