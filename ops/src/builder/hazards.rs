//! Remembers who has touched each stage, and so whom the next step must wait for.
//!
//! Most operands need no record, as a plan only reads them or only writes them.

use std::collections::HashMap;

use crate::ir::plan::Event;
use crate::{Block, Buffer, Region};

#[derive(Default)]
pub struct Hazards(HashMap<Buffer, StageUse>);

/// One use of a stage: written in disjoint blocks, then read.
#[derive(Default)]
struct StageUse {
    /// The end of the previous use.
    vacated: Vec<Event>,
    writes: Vec<(Block, Event)>,
    reads: Vec<Event>,
}

impl Hazards {
    /// Starts a new use of `stage`, whose writes must follow this rank's reads so far and `acks`.
    pub fn claim(&mut self, stage: Region, acks: impl IntoIterator<Item = Event>) {
        let stage_use = self.0.entry(stage.buffer).or_default();
        // An empty message waited for nothing, so it passes on what it should have waited for.
        if !stage_use.writes.is_empty() {
            stage_use.vacated.clear();
        }
        stage_use.writes.clear();
        stage_use.vacated.extend(stage_use.reads.drain(..).chain(acks));
    }

    /// Starts a new use of `stage` that a peer has written by the time of `ready`.
    pub fn receive(&mut self, stage: Region, ready: Event) {
        self.0.insert(stage.buffer, StageUse::default());
        self.write(stage, ready);
    }

    pub fn read(&mut self, region: Region, done: Event) {
        if let Some(stage_use) = self.0.get_mut(&region.buffer) {
            stage_use.reads.push(done);
        }
    }

    pub fn write(&mut self, region: Region, done: Event) {
        if let Some(stage_use) = self.0.get_mut(&region.buffer) {
            stage_use.writes.push((region.block, done));
        }
    }

    pub fn before_read(&self, region: Region) -> impl Iterator<Item = Event> {
        let writes = self.0.get(&region.buffer).into_iter().flat_map(|stage_use| &stage_use.writes);
        writes.filter(move |(block, _)| block.overlaps(region.block)).map(|&(_, done)| done)
    }

    pub fn before_write(&self, region: Region) -> impl Iterator<Item = Event> {
        self.0
            .get(&region.buffer)
            .into_iter()
            .flat_map(|stage_use| stage_use.vacated.iter().copied())
    }

    /// What must happen before a peer may write `stage` again.
    pub fn before_release(&self, stage: Region) -> impl Iterator<Item = Event> {
        self.0.get(&stage.buffer).into_iter().flat_map(|stage_use| stage_use.reads.iter().copied())
    }
}
