//! Who last wrote each byte of a buffer, and who has read it since.

use std::collections::BTreeMap;

use super::Flaw;
use super::clock::{Clock, Moment};
use crate::Span;

/// Disjoint runs of written bytes, by their start.
#[derive(Clone, Default)]
pub struct Ledger(BTreeMap<usize, Entry>);

#[derive(Clone)]
struct Entry {
    end: usize,
    write: Moment,
    /// The latest read by each lane.
    reads: Vec<Moment>,
}

impl Ledger {
    pub fn read(&mut self, bytes: Span, now: Moment, clock: &Clock) -> Result<(), Flaw> {
        let mut fresh_bytes = 0;
        for (&start, entry) in self.isolate(bytes) {
            if !clock.follows(entry.write, now) {
                return Err(Flaw::Race(now.place, entry.write.place));
            }
            entry.reads.retain(|read| read.lane_id != now.lane_id);
            entry.reads.push(now);
            if entry.write.place.call == now.place.call {
                fresh_bytes += entry.end - start;
            }
        }
        if fresh_bytes == bytes.len { Ok(()) } else { Err(Flaw::Uninitialised(now.place)) }
    }

    pub fn write(&mut self, bytes: Span, now: Moment, clock: &Clock) -> Result<(), Flaw> {
        self.overwrite(bytes, now, |entry| {
            let mut earlier = entry.reads.iter().chain([&entry.write]);
            let rival = earlier.find(|&&earlier| !clock.follows(earlier, now))?;
            Some(Flaw::Race(now.place, rival.place))
        })
    }

    /// A write to bytes that must not have been written before.
    pub fn produce(&mut self, bytes: Span, now: Moment) -> Result<(), Flaw> {
        self.overwrite(bytes, now, |entry| Some(Flaw::ProducedTwice(now.place, entry.write.place)))
    }

    pub fn written_bytes(&self) -> usize {
        self.0.iter().map(|(start, entry)| entry.end - start).sum()
    }

    fn overwrite(
        &mut self,
        bytes: Span,
        now: Moment,
        objection: impl Fn(&Entry) -> Option<Flaw>,
    ) -> Result<(), Flaw> {
        let starts: Vec<_> = self.isolate(bytes).map(|(&start, _)| start).collect();
        if let Some(flaw) = starts.iter().find_map(|start| objection(&self.0.remove(start)?)) {
            return Err(flaw);
        }
        if bytes.len > 0 {
            self.0.insert(bytes.start, Entry { end: bytes.end(), write: now, reads: Vec::new() });
        }
        Ok(())
    }

    /// The entries within `bytes`, after splitting those that cross its ends.
    fn isolate(&mut self, bytes: Span) -> impl Iterator<Item = (&usize, &mut Entry)> {
        for edge in [bytes.start, bytes.end()] {
            if let Some((_, entry)) = self.0.range_mut(..edge).next_back()
                && entry.end > edge
            {
                let tail = entry.clone();
                entry.end = edge;
                self.0.insert(edge, tail);
            }
        }
        self.0.range_mut(bytes.iter())
    }
}
