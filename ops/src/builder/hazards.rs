//! Remembers who has touched each stage, and so whom the next step must wait for.
//!
//! Most operands need no record, as a plan only reads them or only writes them.

use std::collections::BTreeMap;

use fnv::FnvHashMap;

use crate::ir::{Block, Buffer, Event, Region, Stage};

pub struct Hazards {
    stages: FnvHashMap<Buffer, StageUse>,
    /// The operands that are overwritten in place, in order, and each lane's latest read of any.
    in_place: Vec<usize>,
    in_place_reads: Vec<Event>,
}

/// One use of a stage: written in disjoint blocks, then read.
#[derive(Default)]
struct StageUse {
    /// The end of the previous use.
    released: Vec<Event>,
    writes: Writes,
    /// Each lane's latest.
    reads: Vec<Event>,
}

/// Blocks by the logarithm of their height and by their first row, so that finding those that
/// overlap a block takes no look at the rest.
#[derive(Default)]
struct Writes(BTreeMap<(u32, usize), Vec<(Block, Event)>>);

impl Writes {
    fn push(&mut self, block: Block, done: Event) {
        let alike = self.0.entry((block.rows.len.max(1).ilog2(), block.rows.start)).or_default();
        // Steps that follow tables name one block again and again.
        alike.retain(|write| (write.0, write.1.flag) != (block, done.flag));
        alike.push((block, done));
    }

    fn overlapping(&self, block: Block) -> impl Iterator<Item = Event> {
        let class_from = |least| self.0.range((least, 0)..).next().map(|(key, _)| key.0);
        let classes = std::iter::successors(class_from(0), move |class| class_from(class + 1));
        let near = classes.flat_map(move |class| {
            self.0.range(
                (class, block.rows.start.saturating_sub(2 << class))..(class, block.rows.end()),
            )
        });
        near.flat_map(|(_, alike)| alike)
            .filter(move |write| write.0.overlaps(block))
            .map(|write| write.1)
    }
}

impl Hazards {
    pub fn new(in_place: Vec<usize>) -> Self {
        Self { stages: FnvHashMap::default(), in_place, in_place_reads: Vec::new() }
    }

    fn is_in_place(&self, region: Region) -> bool {
        matches!(region.buffer, Buffer::Operand(index) if self.in_place.binary_search(&index).is_ok())
    }

    /// Starts a new use of `stage`, whose writes must follow this rank's reads so far and `acks`.
    pub fn claim(&mut self, stage: Region, acks: impl IntoIterator<Item = Event>) {
        let stage_use = self.stages.entry(key(stage)).or_default();
        // An empty message waited for nothing, so it passes on what it should have waited for.
        if !stage_use.writes.0.is_empty() {
            stage_use.released.clear();
        }
        stage_use.writes.0.clear();
        stage_use.released.extend(stage_use.reads.drain(..).chain(acks));
    }

    /// Starts a new use of `stage` that a peer has written by the time of `ready`.
    pub fn receive(&mut self, stage: Region, ready: Event) {
        self.stages.insert(key(stage), StageUse::default());
        self.write(stage, ready);
    }

    pub fn read(&mut self, region: Region, done: Event) {
        if let Some(stage_use) = self.stages.get_mut(&key(region)) {
            stage_use.reads.retain(|read| read.flag != done.flag);
            stage_use.reads.push(done);
        }
        if self.is_in_place(region) {
            self.in_place_reads.retain(|read| read.flag != done.flag);
            self.in_place_reads.push(done);
        }
    }

    pub fn write(&mut self, region: Region, done: Event) {
        if let Some(stage_use) = self.stages.get_mut(&key(region)) {
            stage_use.writes.push(region.block, done);
        }
    }

    pub fn before_read(&self, region: Region) -> impl Iterator<Item = Event> {
        let stage_use = self.stages.get(&key(region));
        stage_use.into_iter().flat_map(move |stage_use| stage_use.writes.overlapping(region.block))
    }

    pub fn before_write(&self, region: Region) -> impl Iterator<Item = Event> {
        let in_place = self.is_in_place(region).then_some(&self.in_place_reads);
        let stage = self.stages.get(&key(region)).map(|stage_use| &stage_use.released);
        stage.or(in_place).into_iter().flatten().copied()
    }

    /// What must happen before a peer may write `stage` again.
    pub fn before_release(&self, stage: Region) -> impl Iterator<Item = Event> {
        self.stages
            .get(&key(stage))
            .into_iter()
            .flat_map(|stage_use| stage_use.reads.iter().copied())
    }
}

/// A stage is the same memory whatever the width of the message in it.
fn key(region: Region) -> Buffer {
    match region.buffer {
        Buffer::Heap(stage) => Buffer::Heap(Stage { stride_elems: 0, ..stage }),
        operand => operand,
    }
}
